"""Answers a question from some notes: index, retrieve, rerank and answer, all on one server.

    moonlet serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
        cross-encoder/ms-marco-MiniLM-L6-v2

    pip install langchain-openai langchain-cohere ollama
    python examples/retrieval.py langchain "When does the library close on Saturdays?"
    python examples/retrieval.py ollama "When does the library close on Saturdays?"
"""

import argparse
from pathlib import Path

import httpx
import numpy as np

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

CANDIDATES = 4  # The embedder finds this many notes, and the slower reranker picks the best of them.
PROMPT = "Note: {note}\n\nAnswer from the note, in one sentence: {question}"
NOTES = [
    "The library opens at nine on weekdays.",
    "The swimming pool closes at seven on Saturdays.",
    "On Saturdays the library closes at noon.",
    "Members may borrow twelve books at a time from the library.",
    "The ferry to the island leaves from pier four.",
    "The bakery on Mill Street is known for its rye bread.",
    "Glass is collected for recycling every second Tuesday.",
    "Dogs must be kept on a lead in the harbour park.",
]


def with_langchain(url, key, notes, question):
    """Returns the best note and the answer."""
    from langchain_cohere import CohereRerank
    from langchain_core.output_parsers import StrOutputParser
    from langchain_core.prompts import ChatPromptTemplate
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    # Without the last argument, LangChain would send the token ids of OpenAI's tokenizer in place of the text.
    embeddings = OpenAIEmbeddings(model=EMBEDDER, base_url=f"{url}/v1", api_key=key, check_embedding_ctx_length=False)
    reranker = CohereRerank(model=RERANKER, base_url=url, cohere_api_key=key, top_n=1)
    chat = ChatOpenAI(model=CHAT, base_url=f"{url}/v1", api_key=key, temperature=0, max_tokens=40)

    index = InMemoryVectorStore.from_texts(notes, embeddings)
    candidates = index.similarity_search(question, k=CANDIDATES)
    [best] = reranker.compress_documents(candidates, question)
    chain = ChatPromptTemplate.from_template(PROMPT) | chat | StrOutputParser()
    return best.page_content, chain.invoke({"note": best.page_content, "question": question})


def with_ollama(url, key, notes, question):
    """Returns the best note and the answer."""
    import ollama

    headers = {"Authorization": f"Bearer {key}"}
    client = ollama.Client(url, headers=headers)

    index = np.array(client.embed(EMBEDDER, notes).embeddings)
    [query] = client.embed(EMBEDDER, question).embeddings
    similarities = index @ query  # the vectors have unit length
    candidates = [notes[number] for number in np.argsort(-similarities)[:CANDIDATES]]

    # Ollama's API has no route for reranking, so this one call is plain HTTP to the same server.
    body = {"model": RERANKER, "query": question, "documents": candidates, "top_n": 1}
    ranking = httpx.post(f"{url}/v1/rerank", json=body, headers=headers, timeout=60).raise_for_status().json()
    best = candidates[ranking["results"][0]["index"]]

    messages = [{"role": "user", "content": PROMPT.format(note=best, question=question)}]
    reply = client.chat(CHAT, messages, options={"temperature": 0, "num_predict": 40})
    return best, reply.message.content


def main():
    clients = {"langchain": with_langchain, "ollama": with_ollama}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("client", choices=clients)
    parser.add_argument("question")
    parser.add_argument("--notes", type=Path, help="a UTF-8 text file with a note on each line")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--api-key", default="none")
    arguments = parser.parse_args()

    notes = NOTES
    if arguments.notes:
        notes = [line for line in arguments.notes.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    note, answer = clients[arguments.client](arguments.url, arguments.api_key, notes, arguments.question)
    print(f"Note:   {note}\nAnswer: {answer}")


if __name__ == "__main__":
    main()
