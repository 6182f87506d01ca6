// Turns a chart's description into uPlot's options and data.
import { DAY, GIB, HOUR, MIB, clock, clockSeconds, date, percent, size } from "../lib/format.js";
import { faded, hatching, paintAbove, paintBehind, tint, token } from "./paint.js";

/** @typedef {import("./chart.js").ChartProps} ChartProps */
/** @typedef {import("../vendor/uplot.js").default} Plot */

// In rem. charts.css places the markers by the same values.
const AXIS_WIDTH = 4.25;
const RIGHT_PADDING = 1.625; // half of a time with seconds
// A line at 100%, or at the limit, stays clear of the plot's edge.
const PERCENT_TOP = 104;
const Y_AXIS_HEADROOM_FACTOR = 1.1;
const BYTE_STEPS = Array.from({ length: 30 }, (_, power) => MIB * 2 ** power);
// uPlot's default steps jump from 1 minute to 5, which leaves a phone with one label.
const TIME_STEPS = [
  ...[1, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800],
  ...[1, 2, 3, 6, 12].map((hours) => hours * HOUR),
  ...[1, 2, 5, 10, 15, 30, 60, 90, 180].map((days) => days * DAY),
];

const rem = () => parseFloat(getComputedStyle(document.documentElement).fontSize);

/**
 * Areas are stacked by painting their running totals from the top one down. Each line brings its band's edges.
 * @param {ChartProps} props
 */
export function layers({ series, history }) {
  const areas = series.filter((one) => one.area);
  /** @type {(number | null)[]} */
  let total = history.times.map((_, at) => (areas.some((one) => one.values[at] != null) ? 0 : null));
  const stacked = areas.map((one) => {
    total = total.map((below, at) => (below == null ? null : below + ((one.heights ?? one.values)[at] ?? 0)));
    // An area's outline ends with its process, or it would run on along the layer below.
    const values = total.map((value, at) =>
      [at - 1, at, at + 1].some((near) => one.values[near] != null) ? value : null,
    );
    return { role: "area", series: one, values };
  });
  const lines = series.filter((one) => !one.area);
  const edges = lines.flatMap((one) =>
    one.band ? [one.band.max, one.band.min].map((values) => ({ role: "edge", series: one, values })) : [],
  );
  return [...stacked.reverse(), ...edges, ...lines.map((one) => ({ role: "line", series: one, values: one.values }))];
}

/**
 * A reading with a gap on both sides has no line to show it.
 * @param {Plot} plot @param {number} index
 */
function lonePoints(plot, index) {
  const values = plot.data[index];
  return [...values.keys()].filter((at) => values[at] != null && values[at - 1] == null && values[at + 1] == null);
}

/** @param {ReturnType<typeof layers>[number]} layer @returns {import("../vendor/uplot.js").default.Series} */
function style({ role, series }) {
  const color = token(series.color);
  if (role === "edge") return { width: 0, points: { show: false } };
  const points = { show: false, filter: lonePoints, size: 4, width: 0, fill: color };
  if (role === "line")
    return { stroke: color, width: series.peak ? 1 : 1.5, dash: series.dashed ? [4, 3] : [], points };
  return {
    stroke: color,
    width: 1.25,
    points,
    fill: series.hatched ? (plot) => hatching(plot.ctx, series.color) : tint(series.color),
  };
}

/** @type {(plot: Plot, times: number[], axis: number, space: number, step: number) => string[]} */
function timeLabels(_plot, times, _axis, _space, step) {
  if (step < 60) return times.map(clockSeconds);
  return times.map((time) => (step >= DAY || clock(time) === "00:00" ? date(time) : clock(time)));
}

/**
 * @param {{current: ChartProps}} latest the callbacks outlive the props that the plot was made with
 * @param {{width: number, height: number}} box
 * @param {(plot: Plot) => void} onCursor
 * @returns {import("../vendor/uplot.js").default.Options}
 */
export function optionsFor(latest, box, onCursor) {
  const { format, onZoom } = latest.current;
  const unit = rem();
  const all = layers(latest.current);
  const axis = { stroke: token("ink-3"), font: `${0.6875 * unit}px ${token("sans")}`, ticks: { show: false } };
  const highEdges = all.flatMap((layer, at) =>
    layer.role === "edge" && layer.values === layer.series.band?.max ? [at] : [],
  );

  /** @type {(plot: Plot, low: number, high: number) => [number, number]} */
  function valueRange(_plot, _low, high) {
    if (format === percent) return [0, PERCENT_TOP];
    const highest = Math.max(high ?? 0, latest.current.limit?.value ?? 0) || (format === size ? GIB : 1);
    return [0, highest * Y_AXIS_HEADROOM_FACTOR];
  }

  /** @param {number} value */
  function valueLabel(value) {
    if (format === size && value === GIB) return "1\u00a0GiB"; // the next label is 2 GiB, so not 1024 MiB
    return value ? format(value) : "0";
  }

  /** @param {Plot} plot */
  function zoom(plot) {
    const { left, width } = plot.select;
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    if (width > unit / 2) onZoom?.(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
  }

  return {
    ...box,
    padding: [unit / 2, RIGHT_PADDING * unit, 0, 0],
    legend: { show: false },
    cursor: {
      y: false,
      points: { show: false },
      drag: { x: Boolean(onZoom), setScale: false },
      bind: { dblclick: () => null },
      // Only the cursor is shared: a drag on one chart must zoom the page once.
      sync: { key: "page", filters: { pub: (type) => type !== "mousedown" && type !== "mouseup" } },
    },
    scales: { x: { range: () => latest.current.span }, y: { range: valueRange } },
    axes: [
      { ...axis, grid: { show: false }, values: timeLabels, incrs: TIME_STEPS, space: 4.5 * unit, size: 1.75 * unit },
      {
        ...axis,
        grid: { stroke: token("line"), width: 1 },
        values: (_, values) => values.map(valueLabel),
        ...(format === size && { incrs: BYTE_STEPS }),
        space: 1.75 * unit,
        size: AXIS_WIDTH * unit,
      },
    ],
    series: [{}, ...all.map(style)],
    bands: highEdges.map((at) => ({ series: [at + 1, at + 2], fill: faded(all[at].series.color, 0.2) })),
    hooks: {
      drawAxes: [(plot) => paintBehind(plot, latest.current)],
      draw: [(plot) => paintAbove(plot, latest.current)],
      setCursor: [onCursor],
      setSelect: [zoom],
    },
  };
}
