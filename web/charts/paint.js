// What is drawn on a chart besides its series: the limit, the forecast, shaded periods and alert markers.

/** @typedef {import("../vendor/uplot.js").default} Plot */
/** @typedef {import("./chart.js").ChartProps} ChartProps */

/** @param {string} name of a colour in tokens.css */
export const token = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** @type {(name: string, opacity: number) => string} */
export const faded = (name, opacity) =>
  token(name) +
  Math.round(opacity * 255)
    .toString(16)
    .padStart(2, "0");

/**
 * A pale but opaque shade, since stacked areas are painted over one another.
 * @param {string} name
 */
export function tint(name) {
  /** @param {string} hex */
  const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
  const ground = channels(token("panel"));
  return `rgb(${channels(token(name)).map((value, at) => Math.round(0.3 * value + 0.7 * ground[at]))})`;
}

/**
 * Stripes, so that stray memory does not differ by its colour alone.
 * @param {CanvasRenderingContext2D} context @param {string} color
 */
export function hatching(context, color) {
  const side = Math.round(6 * devicePixelRatio);
  const tile = Object.assign(document.createElement("canvas"), { width: side, height: side });
  const pen = /** @type {CanvasRenderingContext2D} */ (tile.getContext("2d"));
  pen.fillStyle = token(color);
  pen.fillRect(0, 0, side, side);
  pen.strokeStyle = "#0006";
  pen.lineWidth = devicePixelRatio;
  pen.stroke(new Path2D(`M0 ${side}L${side} 0`));
  return context.createPattern(tile, "repeat") ?? token(color);
}

/**
 * @param {Plot} plot
 * @param {number[]} times @param {number[]} values of the corners
 * @param {{stroke?: string, fill?: string, dash?: number[]}} style
 */
function trace(plot, times, values, { stroke, fill, dash = [] }) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
  ctx.clip();
  ctx.beginPath();
  times.forEach((time, at) => ctx.lineTo(plot.valToPos(time, "x", true), plot.valToPos(values[at], "y", true)));
  if (fill) {
    ctx.fillStyle = fill;
    ctx.fill();
  }
  if (stroke) {
    ctx.strokeStyle = stroke;
    ctx.lineWidth = devicePixelRatio;
    ctx.setLineDash(dash.map((length) => length * devicePixelRatio));
    ctx.stroke();
  }
  ctx.restore();
}

/** @param {Plot} plot @param {ChartProps} props */
export function paintBehind(plot, { shadings = [] }) {
  const top = plot.scales.y.max ?? 0;
  for (const { periods, color } of shadings) {
    const fill = faded(color, 0.2);
    for (const [from, to] of periods) trace(plot, [from, from, to, to], [0, top, top, 0], { fill });
  }
}

/** @param {Plot} plot @param {ChartProps} props */
export function paintAbove(plot, { span, limit, forecast, markers = [] }) {
  const top = plot.scales.y.max ?? 0;
  if (limit) trace(plot, span, [limit.value, limit.value], { stroke: token("ink-2"), dash: [5, 4] });
  if (forecast && limit) {
    const { time, value, earliest, likeliest, latest, color } = forecast;
    trace(plot, [time, earliest, latest], [value, limit.value, limit.value], { fill: faded(color, 0.25) });
    trace(plot, [time, likeliest], [value, limit.value], { stroke: token(color), dash: [3, 3] });
  }
  for (const { time, level } of markers) {
    trace(plot, [time, time], [0, top], { stroke: token(level === "info" ? "ink-3" : `${level}-fill`) });
  }
}
