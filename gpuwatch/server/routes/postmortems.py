"""Why processes ended, and what their GPUs looked like just before."""

import re
from typing import Annotated

from msgspec import Meta, structs
from werkzeug.exceptions import NotFound

from gpuwatch.config.settings import Settings
from gpuwatch.model.postmortem import PostMortem, PostMortemRecord
from gpuwatch.model.usage import PostMortemList
from gpuwatch.server.privacy import recording_without_others_commands, sees_all_commands
from gpuwatch.server.routing import Caller, Download, Name, PageQuery, Routes
from gpuwatch.store import postmortems, user_jobs
from gpuwatch.store.history import History

routes = Routes()


class PostMortemQuery(PageQuery, kw_only=True):
    node: Name | None = None
    gpu: Annotated[Name | None, Meta(description="A GPU's UUID.")] = None
    user: Annotated[Name | None, Meta(description="The victim's user.")] = None
    job: Annotated[Name | None, Meta(description="The victim's job id.")] = None
    alert: Annotated[Name | None, Meta(description="The id of an alert that was firing on the card.")] = None


@routes.get("/api/v1/postmortems")
def list_postmortems(history: History, caller: Caller, query: PostMortemQuery) -> PostMortemList:
    """Processes that failed, or left a nearly full GPU, newest first."""
    with history.database.reading() as db:
        job_ids = [query.job, *(each.job.id for each in user_jobs.find_job(db, query.job))] if query.job else None
        page = postmortems.search(
            db,
            node=query.node,
            gpu_uuid=query.gpu,
            user=query.user,
            job_ids=job_ids,
            alert_id=query.alert,
            limit=query.limit,
            cursor=query.cursor,
        )
    return structs.replace(page, postmortems=[shown_to(caller, each) for each in page.postmortems])


@routes.get("/api/v1/postmortems/<postmortem_id>")
def get_postmortem(history: History, caller: Caller, postmortem_id: str) -> PostMortem:
    """The cause, and who held what just before. Only the owner and admins get the text of its findings."""
    return shown_to(caller, _find(history, postmortem_id).postmortem)


@routes.get("/api/v1/postmortems/<postmortem_id>/recording", media_types=("application/gzip",))
def get_postmortem_recording(history: History, settings: Settings, caller: Caller, postmortem_id: str) -> Download:
    """The GPU's last minutes at full resolution, for `gpuwatch replay`."""
    record = _find(history, postmortem_id)
    if not record.recording:
        raise NotFound("This post-mortem's recording was too large to keep.")
    name = re.sub(r"[^A-Za-z0-9_-]", "_", f"postmortem-{record.postmortem.node}-{postmortem_id}")
    recording = record.recording
    if not sees_all_commands(caller, settings):
        recording = recording_without_others_commands(recording, caller.user)
    return Download(recording, "application/gzip", f"{name}.jsonl.gz")


def shown_to(caller: Caller, postmortem: PostMortem) -> PostMortem:
    """Every route that returns a post-mortem must pass it through this, since its findings quote a private log."""
    is_owner = caller.user is not None and caller.user == postmortem.victim.user
    return postmortem if caller.is_admin or is_owner else postmortem.without_log_text()


def _find(history: History, postmortem_id: str) -> PostMortemRecord:
    with history.database.reading() as db:
        record = postmortems.find(db, postmortem_id)
    if record is None:
        raise NotFound("There is no post-mortem with that id. It may have expired.")
    return record
