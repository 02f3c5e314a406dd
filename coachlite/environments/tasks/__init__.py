"""Small problems of the kinds that users bring, each in its natural units.

They are plain Gymnasium environments. Those of the suite also have `reference_action()`: what an optimal
policy, or a strong known rule, does now. The random draws do not depend on the actions, so that two
policies face the same events.
"""

from coachlite.environments.tasks.exploration import BitFlip as BitFlip
from coachlite.environments.tasks.exploration import Chain as Chain
from coachlite.environments.tasks.logistics import BatchedInventory as BatchedInventory
from coachlite.environments.tasks.logistics import Courier, Inventory, Pharmacy, Tickets
from coachlite.environments.tasks.plant import Battery, Bearing, Fermenter, Gearbox, Reactor, Reservoir
from coachlite.environments.tasks.scheduling import Autoscaler, Dispatch, Milling, PaintShop

# Defaults are chosen on TUNING. HELD_OUT shows how well they carry over to other tasks.
TUNING = Inventory, Battery, Reactor, Tickets, Bearing, Courier
HELD_OUT = Pharmacy, Reservoir, Fermenter, Autoscaler, Dispatch, Gearbox
# Milling's action has parts, and PaintShop's selects from a set.
# The defaults for such spaces were chosen on these.
STRUCTURED = Milling, PaintShop
SUITE = *TUNING, *HELD_OUT, *STRUCTURED
