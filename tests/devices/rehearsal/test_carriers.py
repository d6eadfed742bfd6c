import gc

import torch

from opscope.devices.rehearsal import places
from opscope.devices.rehearsal.carriers import SideTable


def test_a_mark_outlives_a_cycle_that_held_its_storage():
    tensor, place = torch.ones(2), places.Place(0)
    places.set_place(tensor, place)
    cycle = [tensor.untyped_storage()]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert places.place_of(tensor[1:]) is place


def test_the_side_table_keeps_live_storages_and_gives_no_mark_to_a_later_one():
    carrier_of, kept = SideTable(), torch.ones(2)
    carrier_of(kept.untyped_storage()).mark = "kept"
    for _ in range(5000):
        carrier = carrier_of(torch.ones(1).untyped_storage())
        assert not hasattr(carrier, "mark")
        carrier.mark = "gone"
    assert carrier_of(kept[1:].untyped_storage()).mark == "kept"
