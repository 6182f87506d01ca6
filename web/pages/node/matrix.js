// Jobs against GPUs: what each was granted, beside what it uses.
import { jobName, misplacedWord, misplacement } from "../../lib/findings.js";
import { GIB, byName, cardName, counted, knownSum, percent, size } from "../../lib/format.js";
import { useMe } from "../../lib/session.js";
import { classes, html } from "../../lib/ui.js";
import { GpuTile } from "../../components/gpu-tile.js";
import { JobLink, User } from "../../components/names.js";

/** @typedef {import("api").NodeDetail} NodeDetail */
/** @typedef {{job: import("api").Job, user: string | null, pids: Set<number>, granted: Set<string>, why?: string}} Row */

// With more GPUs than this, a phone shows only whole GiB, so that the matrix still fits.
const MAX_GPUS_ON_A_PHONE = 2;
// The jobs' names take the rest of the width.
const GPU_COLUMNS_PERCENT = 84;

/** @param {NodeDetail} node */
export function cardsOf(node) {
  const models = (node.gpus ?? []).map((gpu) => cardName(gpu.name));
  return [...new Set(models)].map((model) => `${models.filter((one) => one === model).length} × ${model}`).join(", ");
}

/** @param {NodeDetail} node */
function rowsOf({ report }) {
  /** @type {Map<string, Row>} */
  const rows = new Map();
  /** @type {(job: import("api").Job, user?: string | null) => Row} */
  function rowFor(job, user = null) {
    const row = rows.get(job.id) ?? { job, user, pids: new Set(), granted: new Set() };
    rows.set(job.id, row);
    return row;
  }
  for (const { job, user, pid, grant } of report?.processes ?? []) {
    const row = rowFor(job, user);
    row.pids.add(pid);
    row.why ??= grant?.evidence;
    for (const uuid of grant?.gpu_uuids ?? []) row.granted.add(uuid);
  }
  for (const { job, user, gpu_uuids: uuids } of report?.reservations ?? []) {
    for (const uuid of uuids) rowFor(job, user).granted.add(uuid);
  }
  return [...rows.values()];
}

/** @type {(row: Row, gpu: import("api").Gpu) => boolean} */
const isGranted = (row, gpu) => [gpu, ...(gpu.mig_instances ?? [])].some(({ uuid }) => row.granted.has(uuid));

/** @param {{node: NodeDetail, row: Row, gpu: import("api").Gpu}} props */
function Share({ node, row, gpu }) {
  const own = gpu.allocations?.filter(({ pid }) => row.pids.has(pid)) ?? [];
  const granted = isGranted(row, gpu);
  if (!own.length) {
    return (
      granted &&
      html`<div class="share granted" title=${row.why}><span>Granted</span><small>${gpu.allocations ? "unused" : "no data"}</small></div>`
    );
  }
  const strays = own.flatMap((allocation) => {
    const alert = misplacement(node, gpu.uuid, allocation.pid);
    return alert ? [{ ...allocation, alert }] : [];
  });
  const work = knownSum(own, (allocation) => allocation.sm_utilization);
  const memory = knownSum(own, (allocation) => allocation.memory_used);
  const brief = memory == null ? null : memory < GIB ? "<1" : Math.round(memory / GIB);
  let note = work == null ? "" : `${percent(Math.min(100, work))} busy`;
  if (strays.length === own.length) note = misplacedWord(strays[0].alert);
  else if (strays.length) note = counted(strays.length, "stray");

  return html`<div class=${classes("share", strays.length ? "misplaced" : "used", granted && "granted")} data-brief=${brief}
    title=${strays[0]?.alert.summary ?? (granted ? row.why : null)}>
    ${granted && html`<span class="spoken">Granted, </span>`}<span>${size(memory)}</span><small>${note}</small>
  </div>`;
}

/** @param {{node: NodeDetail}} props */
export function Matrix({ node }) {
  const me = useMe();
  const gpus = node.report?.gpus ?? [];
  const crowded = gpus.length > MAX_GPUS_ON_A_PHONE;
  // Jobs are sorted by their first own GPU, so healthy jobs form a diagonal and a stray context stands out.
  /** @param {Row} row */
  const home = (row) =>
    gpus.findIndex(
      (gpu) =>
        isGranted(row, gpu) ||
        gpu.allocations?.some(({ pid }) => row.pids.has(pid) && !misplacement(node, gpu.uuid, pid)),
    );
  const rows = rowsOf(node).sort((a, b) => home(a) - home(b) || byName(jobName(a.job), jobName(b.job)));

  return html`
    <div class="panel scroll" role="group" aria-label="Jobs and GPUs" tabindex="0">
      <table class=${classes("matrix", crowded && "crowded")}>
        <thead><tr>
          <th scope="col" class="note">${rows.length ? "Job" : "No jobs"}</th>
          ${node.gpus?.map(
            (gpu) => html`<th key=${gpu.uuid} scope="col" style=${{ width: `${GPU_COLUMNS_PERCENT / gpus.length}%` }}>
              <${GpuTile} node=${node.name} gpu=${gpu} me=${me} />
            </th>`,
          )}
        </tr></thead>
        <tbody>
          ${rows.map(
            (row) => html`<tr key=${row.job.id}>
              <th scope="row">
                <div class="clip"><${JobLink} job=${row.job} /></div>
                <div class="clip note"><${User} name=${row.user} /></div>
              </th>
              ${gpus.map((gpu) => html`<td><${Share} node=${node} row=${row} gpu=${gpu} /></td>`)}
            </tr>`,
          )}
        </tbody>
      </table>
    </div>
    <ul class="legend" hidden=${!rows.length}>
      <li><i class="share granted used"></i>Granted and used</li>
      <li><i class="share granted"></i>Granted, unused</li>
      <li><i class="share used"></i>Used, no grant known</li>
      <li><i class="share misplaced"></i>Stray, or outside its grant</li>
      ${crowded && html`<li class="note brief-unit">Values are GiB</li>`}
    </ul>
  `;
}
