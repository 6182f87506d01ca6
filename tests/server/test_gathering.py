import asyncio

from gpuwatch.server.gathering import Gatherer


def test_pushes_are_held_until_ten_have_come_and_each_keeps_its_bytes_in_order():
    async def gather():
        gatherer, delivered = Gatherer(), []
        for connection, data in [("a", b"head "), ("gone", b"x"), ("large", b"y"), ("a", b"body")]:
            gatherer.add(connection, data, delivered.append)
        gatherer.forget("gone")
        gatherer.add("large", bytes(70_000), delivered.append)
        assert delivered.pop() == b"y" + bytes(70_000)
        for number in range(9):
            assert delivered == []
            gatherer.add(number, b"%d" % number, delivered.append)
        assert delivered == [b"head body", *(b"%d" % number for number in range(9))]

    asyncio.run(gather())


def test_a_push_that_stays_alone_is_let_go_and_the_next_is_not_held():
    async def gather():
        gatherer, delivered = Gatherer(), asyncio.Queue()
        gatherer.add("a", b"first", delivered.put_nowait)
        assert await asyncio.wait_for(delivered.get(), 30) == b"first"
        gatherer.add("b", b"second", delivered.put_nowait)
        assert delivered.get_nowait() == b"second"

    asyncio.run(gather())
