"""Off-policy agents for continuous control."""

AGENTS = {
    "SAC": "sac:SACAgent",
}
ALIASES = {"SoftActorCritic": "SAC"}
