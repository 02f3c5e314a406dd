"""Which policy's rows of a CSV file are read, where it has several, as a trace may."""

from coachlite.config.dataset import ALL_POLICIES
from coachlite.errors import PresetError, suggest
from coachlite.runs.results import POLICY
from coachlite.runs.spreadsheet import Spreadsheet


def keep_policy(sheet: Spreadsheet, chosen: str | None) -> str:
    """Leaves the other rows out of `sheet`, and returns what there is to tell the user of that."""
    if chosen == ALL_POLICIES or (chosen is None and POLICY not in sheet.names):
        return ""
    if POLICY not in sheet.names:
        raise PresetError(f"dataset.policy is {chosen!r}, but {sheet.path} has no column {POLICY}.")
    column = sheet.names.index(POLICY)
    policies = sheet.literal_texts(column)
    names = list(dict.fromkeys(policies))
    listed = f"{', '.join(map(repr, names)):.300}"
    if chosen is None:
        # A trace names the trained policy so. A log of another kind may mix policies on purpose.
        if len(names) > 1 and POLICY in names:
            raise PresetError(
                f"{sheet.path} holds several policies: {listed}. Choose one with dataset.policy, or give "
                f"{ALL_POLICIES!r} there to ignore the column."
            )
        return f" It mixes the policies {listed}; dataset.policy would choose one." if len(names) > 1 else ""
    if chosen not in names:
        raise PresetError(f"{sheet.path} has no policy {chosen!r}{suggest(chosen, names)} It has {listed}.")
    sheet.keep([policy == chosen for policy in policies])
    others = len(policies) - len(sheet.rows)
    return f" These are the rows of the policy {chosen!r}; {others:,} of other policies are left out."
