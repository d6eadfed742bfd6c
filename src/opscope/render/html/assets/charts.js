// Giving a figure from Python the theme's colours, and handing it to plotly.

import { element, SERIES_COLOURS, seriesColour, themeColour } from "./dom.js";
import { unpack } from "./packed.js";

let plotlyLoading = null;

/** plotly is large, so it is packed too. The page's policy allows it by its hash. */
async function loadPlotly() {
  const { text } = await unpack(document.getElementById("plotly"));
  document.body.append(element("script", "", text));
}

export class ChartView {
  static async open(card) {
    return new ChartView(card, await unpack(card.querySelector("script")));
  }

  constructor(card, figure) {
    this.plot = card.querySelector(".plot");
    this.figure = figure;
  }

  async paint() {
    plotlyLoading ??= loadPlotly();
    await plotlyLoading;
    if (!this.plot.offsetWidth) return;
    const { layout, data, kind } = structuredClone(this.figure);
    const zooms = ["levels", "points", "dots"].includes(kind);
    const ink = themeColour("text");
    const isNew = !this.plot.data;
    // Plotly makes room for a mark's words before it extends the axis to zero, which can undo it.
    const legendAt = zooms && layout.annotations?.length ? 1.08 : 1;
    const axis = {
      automargin: true,
      fixedrange: !zooms,
      gridcolor: themeColour("line"),
      zerolinecolor: themeColour("muted"),
      ticklabelstandoff: 6,
    };
    await Plotly.react(
      this.plot,
      data.map((trace, index) => this.coloured(trace, index)),
      {
        ...layout,
        width: this.plot.offsetWidth,
        shapes: layout.shapes?.map((shape) => ({
          ...shape,
          line:
            shape.type === "rect"
              ? { color: seriesColour(5), width: 3 }
              : { color: themeColour("muted"), width: 1.5, dash: "dash" },
        })),
        annotations: layout.annotations?.map((mark) => ({
          ...mark,
          ax: 0,
          ay: -22,
          arrowcolor: ink,
          arrowwidth: 1,
          bgcolor: themeColour("card"),
        })),
        xaxis: { ...axis, ...layout.xaxis },
        yaxis: { ...axis, ...layout.yaxis },
        margin: { t: 10, r: kind === "bars" ? 70 : 24, b: 56, l: 60 },
        font: { family: getComputedStyle(this.plot).fontFamily, color: ink },
        paper_bgcolor: "transparent",
        plot_bgcolor: "transparent",
        bargap: 0.3,
        legend: { orientation: "h", traceorder: "normal", x: 0, y: legendAt, yanchor: "bottom" },
        hovermode: "closest",
        hoverlabel: {
          align: "left",
          bgcolor: themeColour("card"),
          bordercolor: themeColour("muted"),
          font: { color: ink },
        },
      },
      { displayModeBar: false, typesetMath: false },
    );
    if (!isNew) return;
    this.plot.on("plotly_click", ({ points: [{ customdata: wanted }] }) => {
      if (wanted) dispatchEvent(new CustomEvent("visit", { detail: ["#timeline", wanted] }));
    });
  }

  coloured(trace, index) {
    if (trace.type === "heatmap") {
      const colorscale = [0, 1].map((end) => [end, themeColour(`heat-${end}`)]);
      return { ...trace, colorscale };
    }
    const color = seriesColour(index);
    if (trace.meta === "changes") {
      return { ...trace, marker: { color: trace.x.map((x) => seriesColour(x > 0 ? 1 : 0)) } };
    }
    // Shapes and patterns tell series apart where colour alone would not.
    const symbol = ["circle", "diamond", "square", "triangle-up"][index % 4];
    const pattern = { shape: index < SERIES_COLOURS ? "" : "/" };
    const size = trace.x.length > 200 ? 5 : 9;
    const whiskers = { color: themeColour("text"), thickness: 1.5 };
    return {
      ...trace,
      marker: trace.type === "bar" ? { color, pattern } : { color, symbol, size, opacity: 0.8 },
      error_x: trace.error_x && { ...trace.error_x, ...whiskers },
      error_y: trace.error_y && { ...trace.error_y, ...whiskers },
      line: { color, width: 1.5, ...trace.line },
    };
  }
}
