"""Run LLM agents as Temporal workflows and keep their prompts in the vendor's cache."""
