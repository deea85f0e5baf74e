"""BERT, and RoBERTa with its multilingual form XLM-RoBERTa: the encoders of most small embedders and rerankers."""

from moonlet.models.bert.encoder import BertEncoder
from moonlet.models.bert.prompter import BertPrompter
from moonlet.models.family import EncoderFamily

FAMILY = EncoderFamily(BertEncoder, BertPrompter)

_BASES = "Bert", "Roberta", "XLMRoberta"
_HEADS = "Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"
ARCHITECTURES = (*(base + head for base in _BASES for head in _HEADS), "BertForPreTraining")
