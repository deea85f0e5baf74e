"""Most tests ask one question and want its parsed reply, which `LLM` returns two lists deep."""


def chat_reply(llm, messages, sampling_params=None, **options):
    [output] = llm.chat(messages, sampling_params, **options)
    return output.outputs[0].reply


def generate_reply(llm, prompt, sampling_params=None):
    [output] = llm.generate(prompt, sampling_params)
    return output.outputs[0].reply
