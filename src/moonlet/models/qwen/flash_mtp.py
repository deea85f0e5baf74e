"""The MTP head of Qwen3.8-Flash-Next, which reads and writes all the streams of the residual."""

from torch import Tensor

from moonlet.layers.basic import Linear
from moonlet.layers.decoder import Decoder, MtpNames
from moonlet.models.mtp import MtpLayer
from moonlet.weights.loader import Loader

MTP_NAMES = MtpNames(
    block="mtp.layers.0",
    embedding_norm="mtp.pre_fc_norm_embedding",
    hidden_norm="mtp.pre_fc_norm_hidden",
    projection="mtp",  # It has two, `fc_embedding` and `fc_hidden`.
    final_norm="mtp.hyper_connection_mixer",
)


class FlashMtpHead(MtpLayer):
    def __init__(self, names: MtpNames, load: Loader, target: Decoder) -> None:
        super().__init__(names, load, target)
        config = target.config
        projections = load.at(names.projection)
        self._project_embedding = Linear.load(projections, "fc_embedding", config.hidden, config.hidden)
        self._project_stream = Linear.load(projections, "fc_hidden", config.hidden, config.hidden)
        self._final_norm = target.residual.final_norm(projections)

    def fuse(self, aux_hidden_states: Tensor) -> Tensor:
        return aux_hidden_states[:, 0]

    def inputs(self, tokens: Tensor, states: Tensor) -> Tensor:
        """The norm takes one mean over all streams, as in vLLM and SGLang. transformers takes one for each."""
        embedding = self._project_embedding(self._embedding_norm(self._target.embed(tokens.int())))
        streams = self._project_stream(self._hidden_norm(states).view(-1, self.branch_width))
        return (streams.view(len(tokens), -1, self.branch_width).float() + embedding[:, None]).flatten(1)

    def feed_back(self, states: Tensor) -> Tensor:
        return states
