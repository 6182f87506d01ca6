// One chart over time. All those on a page share a cursor, and their legends show the values under it.
import uPlot from "../vendor/uplot.js";
import { DAY, clock, clockSeconds, date, dateTime, duration } from "../lib/format.js";
import { theme } from "../lib/preferences.js";
import { classes, html, useLayoutEffect, useRef, useState } from "../lib/ui.js";
import { Mark } from "../components/icons.js";
import { layers, optionsFor } from "./options.js";

/** @typedef {(number | null)[]} Column null is a gap */
/**
 * @typedef {object} Series
 * @property {string} label
 * @property {Column} values
 * @property {string} color a name from tokens.css
 * @property {{min: Column, max: Column}} [band]
 * @property {boolean} [area] stacked on the areas before it
 * @property {Column} [heights] how thick an area is drawn, where its values would stack too high
 * @property {boolean} [hatched]
 * @property {boolean} [dashed]
 * @property {boolean} [peak] a thin line of each step's highest reading
 */
/** @typedef {{time: number, level: string, label: string, href: string}} Marker */
/** @typedef {{label: string, color: string, periods: [number, number][]}} Shading */
/**
 * @typedef {object} Forecast the times at which `value`, read at `time`, reaches the limit
 * @property {number} time
 * @property {number} value
 * @property {number} earliest
 * @property {number} likeliest
 * @property {number} latest
 * @property {string} color
 * @property {string} label
 */
/**
 * @typedef {object} ChartProps
 * @property {string} title
 * @property {{times: number[], step: number}} history
 * @property {[number, number]} span
 * @property {Series[]} series
 * @property {(value: number | null | undefined) => string} format
 * @property {{value: number, label: string}} [limit]
 * @property {Forecast} [forecast]
 * @property {Marker[]} [markers]
 * @property {Shading[]} [shadings]
 * @property {(since: number, until: number) => void} [onZoom]
 * @property {boolean} [tall]
 * @property {string} [note]
 */

// History arrives in batches, so a reading this old still stands for the present. A legend dates an older one.
export const LAG_SECONDS = 30;
const MAX_MARKERS_NAMED = 4;

/** @param {ChartProps} props */
function Plot(props) {
  const { title, history, span, series, format, limit, forecast, markers = [], shadings = [] } = props;
  const host = useRef(/** @type {HTMLElement | null} */ (null));
  const plot = useRef(/** @type {uPlot | null} */ (null));
  const latest = useRef(props);
  const [cursor, setCursor] = useState(/** @type {number | null} */ (null));
  latest.current = props;
  const shape = JSON.stringify(series.map((one) => [one.color, one.area, one.hatched, Boolean(one.band)]));

  useLayoutEffect(() => {
    const element = /** @type {HTMLElement} */ (host.current);
    const box = () => ({ width: element.clientWidth, height: element.clientHeight });
    const options = optionsFor(latest, box(), (moved) => setCursor(moved.cursor.idx ?? null));
    const made = (plot.current = new uPlot(options, undefined, element));
    const observer = new ResizeObserver(() => made.setSize(box()));
    observer.observe(element);
    return () => {
      observer.disconnect();
      made.destroy();
    };
  }, [shape, theme.use()]);

  useLayoutEffect(() => {
    const middles = history.times.map((time) => time + history.step / 2);
    plot.current?.setData([middles, ...layers(props).map((layer) => layer.values)]);
  }, [props, theme.get()]);

  const last = history.times.length - 1;
  const newest = history.times.findLastIndex((_, step) => series.some((one) => one.values[step] != null));
  const at = cursor != null && cursor <= last ? cursor : null;
  const when = span[1] - span[0] > DAY ? dateTime : clock;
  /** @param {Series} one */
  function valueOf({ values, area, peak }) {
    const known = values.filter((value) => value != null);
    if (at != null || !known.length) return format(values[at ?? last]);
    if (peak) return format(Math.max(...known));
    const own = values.findLastIndex((value) => value != null);
    const isOld = history.times[last] - history.times[own] > Math.max(history.step, LAG_SECONDS);
    const time = when(history.times[own] + history.step);
    if (area && (isOld || own < newest)) return `reached ${format(Math.max(...known))} by ${time}`;
    return isOld ? `${format(values[own])} at ${time}` : format(values[own]);
  }
  /** @param {Marker} marker */
  const place = (marker) => (marker.time - span[0]) / (span[1] - span[0]);
  const shown = markers.filter((one) => place(one) >= 0 && place(one) <= 1).sort((a, b) => a.time - b.time);

  return html`
    <div class="chart-time note">${at != null && `${date(history.times[at])}, ${clockSeconds(history.times[at])}`}</div>
    <div class="chart-body">
      <div class="chart-plot" ref=${host} role="img" aria-label="${title} over time"></div>
      <div class="chart-markers">
        ${shown.map(
          (marker) => html`<a key=${marker.href} href=${marker.href} title=${marker.label} aria-label=${marker.label}
            style=${{ left: `${place(marker) * 100}%` }}><${Mark} level=${marker.level} /></a>`,
        )}
      </div>
    </div>
    <ul class="legend">
      ${series.map(
        (one) => html`<li>
          <${Swatch} color=${one.color} shape=${classes(!one.area && "line", one.dashed && "dashed", one.hatched && "hatched")} />
          <span>${one.label}</span><b>${valueOf(one)}</b>
        </li>`,
      )}
      ${limit && html`<li><${Swatch} color="ink-2" shape="line dashed" />${limit.label}<b>${format(limit.value)}</b></li>`}
      ${forecast && html`<li><${Swatch} color=${forecast.color} shape="faint" />${forecast.label}</li>`}
      ${shadings.map((shading) => html`<li><${Swatch} color=${shading.color} shape="faint" />${shading.label}</li>`)}
      ${
        shown.length <= MAX_MARKERS_NAMED &&
        shown.map(
          ({ level, label, time }) =>
            html`<li><${Mark} level=${level} /><span>${label}</span><b>${when(time)}</b></li>`,
        )
      }
      ${props.note && html`<li class="note">${props.note}</li>`}
    </ul>
  `;
}

/** @param {{color: string, shape: string}} props */
const Swatch = ({ color, shape }) => html`<i class="swatch ${shape}" style=${{ color: `var(--${color})` }}></i>`;

/** @param {ChartProps} props */
export function Chart(props) {
  const hasData = props.series.some((one) => one.values.some((value) => value != null));
  return html`<figure class=${classes("chart panel", props.tall && "tall")}>
    <figcaption>${props.title}</figcaption>
    ${hasData ? html`<${Plot} ...${props} />` : html`<p class="chart-empty">No readings in this range</p>`}
  </figure>`;
}

/** @param {{step: number}} history For the legend of a chart that draws each step's highest reading. */
export const peaksNote = ({ step }) => `The peak of each ${duration(step)}`;

const SERIES_COLORS = 6;

/** @param {number} place */
export const seriesColor = (place) => `series-${(place % SERIES_COLORS) + 1}`;

/** @param {number} place Once the colours run out, they come round again dashed. */
export const lineStyle = (place) => ({
  color: seriesColor(place),
  dashed: Math.floor(place / SERIES_COLORS) % 2 === 1,
});
