"""OpenAI's and Anthropic's HTTP APIs, on stateless CPU replicas."""
