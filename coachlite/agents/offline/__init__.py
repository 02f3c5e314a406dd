"""Agents that learn from a dataset alone."""

AGENTS = {
    "BC": "bc:BCAgent",
    "BCQ": "bcq:BCQAgent",
    "CQL": "cql:CQLAgent",
    "TD3BC": "td3bc:TD3BCAgent",
    "IQL": "iql:IQLAgent",
}
ALIASES: dict[str, str] = {}
