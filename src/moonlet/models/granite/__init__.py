"""IBM's Granite mixture of experts."""

from moonlet.models.family import Family
from moonlet.models.granite.network import network
from moonlet.models.granite.prompter import GranitePrompter

FAMILY = Family(network, GranitePrompter)
