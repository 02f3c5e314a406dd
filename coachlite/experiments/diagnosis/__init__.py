"""Why a run is not learning, from what its folder holds."""
