"""A region's bookkeeping, over a stand-in for the CUDA driver that keeps its memory on the host."""

import ctypes
from ctypes import memmove, memset, string_at

import pytest

from sangam.engine import sleep

SIZE = 4096


class FakeDriver:
    def __init__(self):
        self.ranges, self.mapped, self.room = [], set(), 2

    def __call__(self, name, *arguments):
        values = [getattr(one, "value", one) for one in arguments]
        if name in ("cuMemAddressReserve", "cuMemAllocHost_v2"):
            self.ranges.append(ctypes.create_string_buffer(values[1]))
            arguments[0]._obj.value = ctypes.addressof(self.ranges[-1])
        elif name == "cuMemCreate" and len(self.mapped) == self.room:
            raise OSError("out of memory")
        elif name == "cuMemMap":
            assert values[0] not in self.mapped
            self.mapped.add(values[0])
        elif name == "cuMemUnmap":
            self.mapped.remove(values[0])
            memset(values[0], 0xFF, values[1])
        elif name.startswith(("cuMemcpy", "cuMemset")):
            assert values["DtoH" in name] in self.mapped
            (memmove if "cpy" in name else memset)(*values)


@pytest.mark.parametrize(("save", "expected"), [(True, b"\7"), (False, b"\0")])
def test_a_region_wakes_with_its_contents_or_zeros_even_after_a_failure(monkeypatch, save, expected):
    monkeypatch.setattr(sleep, "call", driver := FakeDriver())
    region = sleep.Region(enabled=False)
    addresses = [region._allocate(SIZE, 0, None) for _ in range(2)]
    assert region._allocate(SIZE, 0, None) is None
    for address in addresses:
        memset(address, 7, SIZE)
    region.sleep(save)
    region.sleep(save)
    assert not driver.mapped
    driver.room = 1
    with pytest.raises(OSError, match="out of memory"):
        region.wake()
    driver.room = 2
    region.wake()
    assert [string_at(address, SIZE) for address in addresses] == [expected * SIZE] * 2
    assert ctypes.sizeof(sleep._AllocationProperties) == 32  # as in cuda.h


def test_one_host_copy_serves_every_sleep_until_the_contents_are_dropped(monkeypatch):
    monkeypatch.setattr(sleep, "call", driver := FakeDriver())
    region = sleep.Region(enabled=False)
    address = region._allocate(SIZE, 0, None)
    for written, save, expected in (1, True, b"\1"), (2, True, b"\2"), (3, False, b"\0"):
        memset(address, written, SIZE)
        region.sleep(save)
        region.wake()
        assert string_at(address, SIZE) == expected * SIZE
    assert len(driver.ranges) == 2
