"""Small problems of the kinds that users bring, each in its natural units.

They are plain Gymnasium environments. Those of the suite also have `reference_action()`: what an optimal
policy, or a strong known rule, does now. Chance is drawn alike whatever the actions, so that two policies
meet the same cases.
"""

from coachlite.environments.tasks.bit_flip import BitFlip as BitFlip
from coachlite.environments.tasks.chain import Chain as Chain
from coachlite.environments.tasks.energy import Battery, Reservoir
from coachlite.environments.tasks.inventory import BatchedInventory as BatchedInventory
from coachlite.environments.tasks.inventory import Inventory, Pharmacy
from coachlite.environments.tasks.maintenance import Bearing, Gearbox
from coachlite.environments.tasks.pricing import Tickets
from coachlite.environments.tasks.process_control import Fermenter, Reactor
from coachlite.environments.tasks.queueing import Autoscaler, Dispatch
from coachlite.environments.tasks.routing import Courier
from coachlite.environments.tasks.scheduling import Milling, PaintShop

# Defaults are chosen on the first half, and the second shows how they carry over.
TUNING = Inventory, Battery, Reactor, Tickets, Bearing, Courier
HELD_OUT = Pharmacy, Reservoir, Fermenter, Autoscaler, Dispatch, Gearbox
# An action with parts, and a set to choose from. The defaults for such spaces were chosen on these.
STRUCTURED = Milling, PaintShop
SUITE = *TUNING, *HELD_OUT, *STRUCTURED
