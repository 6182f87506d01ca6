import threading

from gpuwatch.priority import Priority


def test_other_work_waits_for_what_is_urgent_but_not_for_ever(monkeypatch):
    priority = Priority()
    with priority.urgent():
        monkeypatch.setattr("gpuwatch.priority._MAX_PAUSE_SECONDS", 60)
        waiting = threading.Thread(target=priority.give_way)
        waiting.start()
        waiting.join(0.05)
        assert waiting.is_alive()
    waiting.join(30)
    assert not waiting.is_alive()

    monkeypatch.setattr("gpuwatch.priority._MAX_PAUSE_SECONDS", 0.01)
    with priority.urgent():
        waiting = threading.Thread(target=priority.give_way)
        waiting.start()
        waiting.join(30)
        assert not waiting.is_alive()
