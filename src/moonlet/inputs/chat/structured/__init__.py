"""Structured outputs and tool calls: from schemas and grammars to llguidance matchers, and the check of the result.

A JSON schema passes through `schemas` (one dialect, references resolved), `shapes` (the forms that each value may
take) and `json_rules` (Lark rules). `validation` then checks the finished output against the whole schema.
"""
