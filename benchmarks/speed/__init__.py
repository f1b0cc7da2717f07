"""warmloop's speed beside Pydantic AI and the OpenAI Agents SDK on Temporal, and beside a bare workflow."""
