"""A real agent on the stand-in pushes to a real hub, whose commands and Slack messages are then read."""

import copy
import json

from tests.nvml_stub.node import StubNode, read_recording
from tests.support.daemons import HURRIED, Daemon
from tests.support.system import RECORDINGS, run_gpuwatch, wait_for


def test_a_fault_stays_in_the_report_of_a_job_that_has_ended_and_in_the_record_of_its_card(tmp_path, slack):
    header, frames = read_recording(RECORDINGS / "placement/darknet.jsonl.gz")
    frame = copy.deepcopy(frames[0])
    failing, hot = frame["gpus"][6], frame["gpus"][7]
    failing |= {"serial": "1650923001234", "part_number": "692-2G520-0200-000", "vbios_version": "96.00.74.00.0D"}
    hub_env = HURRIED | {"GPUWATCH_SLACK_WEBHOOK": slack.url}
    with StubNode(header, [frame, *frames]) as node, Daemon("hub", tmp_path / "hub", env=hub_env) as hub:

        def gpuwatch(*arguments, url=hub.url):
            done = run_gpuwatch(*arguments, "--url", url)
            assert done.returncode == 0, done.stderr
            return done.stdout

        def jobs():
            return [job for job in hub.json("/api/v1/jobs")["jobs"] if 6 in [at["gpu"] for at in job["placements"]]]

        env = {"GPUWATCH_INGEST_TOKEN": hub.ingest_token, "GPUWATCH_HEALTH_THROTTLE_AFTER": "1"}
        with Daemon("agent", tmp_path / "agent", "--hub", hub.url, env=node.env | HURRIED | env) as agent:
            (job,) = wait_for(jobs)
            hot["clock_event_reasons"] = 0x48
            node.show(frame)
            wait_for(lambda: hub.alerts("throttled"))
            failing["xids"] = [119]
            node.show(frame)
            wait_for(lambda: hub.alerts("hardware_fault"))
            node.show(frame | {"gpus": [each | {"allocations": [], "xids": []} for each in frame["gpus"]]})
            wait_for(lambda: not jobs())
            assert "Xid 119" in gpuwatch("cards", failing["serial"], url=agent.url)

        report = gpuwatch("report", "--job", job["job"]["id"])
        assert "Xid 119" in report
        assert "clocks are held down" in report
        for words in ("Xid 119", "clocks are held down"):
            message, *_ = wait_for(lambda words=words: [each.text for each in slack.messages if words in each.text])
            assert f"Jobs hit: {job['user']}'s" in message

        listing, record = gpuwatch("cards"), gpuwatch("cards", failing["serial"])
        assert "Nodes to drain" in listing
        assert any(failing["serial"] in line and "Xid 119" in line for line in listing.splitlines())
        assert any(hot["uuid"] in line and "Hardware thermal" in line for line in listing.splitlines())
        for fact in (failing["part_number"], failing["vbios_version"], "(GSP): 1 time", "1 job hit"):
            assert fact in record
        assert len(json.loads(gpuwatch("cards", "--all", "--json"))["cards"]) == 8
        unknown = run_gpuwatch("cards", "no?such%20card", "--url", hub.url)
        assert unknown.returncode == 2
        assert "No card with the serial number or UUID 'no?such%20card'" in unknown.stderr
