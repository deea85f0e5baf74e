"""The public import path of the Ray Data stage."""

from moonlet.entrypoints.ray import chat

__all__ = ["chat"]
