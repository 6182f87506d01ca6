// The time range of a page's charts: `range=6h` follows the clock, and `from` with `to` stands still.
import { apiUrl } from "../lib/api.js";
import { DAY, HOUR, period } from "../lib/format.js";
import { usePoll } from "../lib/poll.js";
import { go, here, route } from "../lib/router.js";
import { now, recordingStart } from "../lib/session.js";
import { html } from "../lib/ui.js";
import { Icon } from "../components/icons.js";
import { Choice } from "../components/layout.js";

/** @typedef {{name: string | null, since: number, until: number}} Range `name` is null when it stands still */

/** @type {Record<string, number>} */
const PRESETS = { "5m": 300, "15m": 900, "1h": HOUR, "3h": 3 * HOUR, "24h": DAY, "7d": 7 * DAY, "30d": 30 * DAY };
/** @type {Record<string, number>} */
const UNITS = { m: 60, h: HOUR, d: DAY, w: 7 * DAY };
const MIN_RANGE_SECONDS = 60;
const MAX_RANGE_SECONDS = PRESETS["30d"];
const LATEST_TIME = 1e11; // far enough, and well within what Date can hold

/** @type {(seconds: number) => number} */
const clamped = (seconds) => Math.min(MAX_RANGE_SECONDS, Math.max(MIN_RANGE_SECONDS, seconds));

/** @returns {Record<string, number>} A replay adds the whole of its recording. */
function presets() {
  const start = recordingStart.get();
  return start ? { ...PRESETS, all: clamped(Math.ceil(now() - start)) } : PRESETS;
}

/** @returns {Range} */
export function useRange() {
  const { query } = route.use();
  const [since, until] = [Number(query.get("from")), Number(query.get("to"))];
  if (since > 0 && until > since && until < LATEST_TIME) return { name: null, since, until };
  const asked = query.get("range") ?? "";
  const lengths = presets();
  const [, count, unit] = /^(\d+(?:\.\d+)?)([mhdw])$/.exec(asked) ?? [];
  if (unit) {
    const length = clamped(Number(count) * UNITS[unit]);
    const preset = Object.keys(PRESETS).find((name) => PRESETS[name] === length);
    return { name: preset ?? (length > MIN_RANGE_SECONDS ? asked : "1m"), since: now() - length, until: now() };
  }
  const usual = lengths.all ? "all" : "1h";
  const name = Object.hasOwn(lengths, asked) ? asked : usual;
  return { name, since: now() - lengths[name], until: now() };
}

/**
 * @param {string | null} path
 * @param {import("../lib/router.js").Query} query
 * @param {Range} range
 */
export function useHistory(path, query, range) {
  const length = Math.round(range.until - range.since);
  const span = range.name ? { since: `${length}s` } : { since: Math.floor(range.since), until: Math.ceil(range.until) };
  // A chart is fetched about once for each new point, since a longer range costs the server more.
  const seconds = Math.min(120, Math.max(3, length / Number(query.points ?? 360)));
  return usePoll(path && apiUrl(path, { ...query, ...span }), range.name ? Math.round(seconds) : 60);
}

/** @type {(since: number, until: number) => void} */
export function zoomTo(since, until) {
  const length = clamped(until - since);
  const to = Math.round(Math.min(now(), (since + until + length) / 2));
  go(here({ range: null, from: to - Math.round(length), to }));
}

/** @param {{range: Range}} props */
export function RangePicker({ range }) {
  const { name, since, until } = range;
  const length = until - since;
  /** @type {[import("../components/icons.js").IconName, string, number, number, boolean][]} */
  const moves = [
    ["left", "Earlier", since - length / 2, until - length / 2, false],
    ["minus", "Zoom out", since - length / 2, until + length / 2, length >= MAX_RANGE_SECONDS],
    ["plus", "Zoom in", since + length / 4, until - length / 4, length <= MIN_RANGE_SECONDS],
    ["right", "Later", since + length / 2, until + length / 2, Boolean(name)],
  ];
  const lengths = Object.entries({ ...presets(), ...(name && name !== "all" && { [name]: length }) });
  const options = lengths
    .sort((a, b) => (a[0] === "all" || b[0] === "all" ? 0 : a[1] - b[1]))
    .map(([one]) => [one, one]);
  const asked = route.use().query.get("range");
  return html`
    ${!name && html`<span class="note">${period(since, until)}</span>`}
    ${name && asked && asked !== name && html`<span class="note">Showing ${name} in place of “${asked}”</span>`}
    <div class="choice" role="group" aria-label="Move in time">
      ${moves.map(
        ([icon, label, from, to, disabled]) =>
          html`<button aria-label=${label} title=${label} disabled=${disabled} onClick=${() => zoomTo(from, to)}>
            <${Icon} name=${icon} />
          </button>`,
      )}
    </div>
    <${Choice} label="Time range" name="range" value=${name} options=${options} clear=${["from", "to"]} />
  `;
}
