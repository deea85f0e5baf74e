"""Joins a model with its head for multi-token prediction, which the converter may write to a file of its own."""

from moonlet.weights.gguf.header import Header


def has_mtp_head(header: Header) -> bool:
    return f"blk.{_layers(header)}.nextn.eh_proj.weight" in header.records


def is_mtp_head_of(model: Header, head: Header) -> bool:
    """The head of another model of the same size passes too. It would only draft badly, since drafts are checked."""
    if _architecture(head) != _architecture(model):
        return False
    width = f"{_architecture(model)}.embedding_length"
    return head.metadata[width] == model.metadata[width] and _layers(head) == _layers(model) and has_mtp_head(head)


def with_mtp_head(model: Header, head: Header) -> Header:
    """Returns the header of one file that has both. The head's copies of the embedding and LM head are left out."""
    architecture = _architecture(model)
    layers = _layers(model)
    counts = {f"{architecture}.block_count": layers + 1, f"{architecture}.nextn_predict_layers": 1}
    block = {name: record for name, record in head.records.items() if name.startswith(f"blk.{layers}.")}
    return Header(model.metadata | counts, model.records | block)


def _architecture(header: Header) -> str | None:
    return header.metadata.get("general.architecture")


def _layers(header: Header) -> int:
    """The head's block comes after this many."""
    keys = header.under(f"{_architecture(header)}.")
    return keys["block_count"] - keys.get("nextn_predict_layers", 0)
