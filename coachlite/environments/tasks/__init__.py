"""Small problems of the kinds that users bring, each in its natural units.

They are plain Gymnasium environments. Each task in `SUITE` also has `reference_action()`, which returns the
action of an optimal policy or a strong known rule. The random draws do not depend on the actions, so two
policies face the same events.
"""

from coachlite.environments.tasks.exploration import BitFlip as BitFlip
from coachlite.environments.tasks.exploration import Chain as Chain
from coachlite.environments.tasks.logistics import BatchedInventory as BatchedInventory
from coachlite.environments.tasks.logistics import Courier, Inventory, Pharmacy, Tickets
from coachlite.environments.tasks.plant import Battery, Bearing, Fermenter, Gearbox, Reactor, Reservoir
from coachlite.environments.tasks.scheduling import Autoscaler, Dispatch, Milling, PaintShop

# coachlite's defaults are tuned on the TUNING tasks. The HELD_OUT tasks show how well the defaults
# generalise.
TUNING = Inventory, Battery, Reactor, Tickets, Bearing, Courier
HELD_OUT = Pharmacy, Reservoir, Fermenter, Autoscaler, Dispatch, Gearbox
# The defaults for composite actions (Milling) and for selecting from a set (PaintShop) are tuned on these.
STRUCTURED = Milling, PaintShop
SUITE = *TUNING, *HELD_OUT, *STRUCTURED
