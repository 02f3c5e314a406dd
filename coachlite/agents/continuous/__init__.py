"""Off-policy agents for continuous control."""

AGENTS = {
    "SAC": "sac:SACAgent",
    "TQC": "tqc:TQCAgent",
    "CrossQ": "crossq:CrossQAgent",
    "DDPG": "ddpg:DDPGAgent",
    "TD3": "td3:TD3Agent",
    "NAF": "naf:NAFAgent",
}
ALIASES = {"SoftActorCritic": "SAC"}
