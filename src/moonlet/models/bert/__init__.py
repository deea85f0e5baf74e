"""BERT, and RoBERTa with its multilingual form XLM-RoBERTa: the encoders of most small embedders and rerankers."""

from moonlet.models.bert.encoder import BertEncoder
from moonlet.models.bert.prompter import BertPrompter
from moonlet.models.family import EncoderFamily

FAMILY = EncoderFamily(BertEncoder, BertPrompter)
