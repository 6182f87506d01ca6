"""What a GPU looked like when a process likely ran out of memory on it."""

import re
from typing import Annotated

from msgspec import Meta
from werkzeug.exceptions import NotFound

from gpuwatch.model.postmortem import PostMortem, PostMortemRecord
from gpuwatch.model.usage import PostMortemList
from gpuwatch.server.routes.history import Name
from gpuwatch.server.routing import Download, PageQuery, Routes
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
def list_postmortems(history: History, query: PostMortemQuery) -> PostMortemList:
    """Processes that vanished from a nearly full GPU, newest first."""
    with history.database.reading() as db:
        job_ids = [query.job, *(each.job.id for each in user_jobs.find_job(db, query.job))] if query.job else None
        return postmortems.search(
            db,
            node=query.node,
            gpu_uuid=query.gpu,
            user=query.user,
            job_ids=job_ids,
            alert_id=query.alert,
            limit=query.limit,
            cursor=query.cursor,
        )


@routes.get("/api/v1/postmortems/<postmortem_id>")
def get_postmortem(history: History, postmortem_id: str) -> PostMortem:
    """Who held what just before, and the likely cause."""
    return _find(history, postmortem_id).postmortem


@routes.get("/api/v1/postmortems/<postmortem_id>/recording", media_types=("application/gzip",))
def get_postmortem_recording(history: History, postmortem_id: str) -> Download:
    """The GPU's last minutes at full resolution, for `gpuwatch replay`."""
    record = _find(history, postmortem_id)
    if not record.recording:
        raise NotFound("This post-mortem's recording was too large to keep.")
    name = re.sub(r"[^A-Za-z0-9_-]", "_", f"postmortem-{record.postmortem.node}-{postmortem_id}")
    return Download(record.recording, "application/gzip", f"{name}.jsonl.gz")


def _find(history: History, postmortem_id: str) -> PostMortemRecord:
    with history.database.reading() as db:
        record = postmortems.find(db, postmortem_id)
    if record is None:
        raise NotFound("There is no post-mortem with that id. It may have expired.")
    return record
