// Navigation and theme. A section's widgets are built when it is first shown.

import { ChartView } from "./charts.js";
import { Explorer } from "./explorer.js";
import { DataTable } from "./tables.js";

const WIDGETS = { table: DataTable, chart: ChartView, explorer: Explorer };
const root = document.documentElement;
const sections = [...document.querySelectorAll("section")];
const widgetsBySection = new Map();
let current = null;

function widgetsOf(section) {
  if (!widgetsBySection.has(section)) {
    const widgets = [...section.querySelectorAll("[data-widget]")].map((card) => {
      const data = JSON.parse(card.querySelector("script").textContent);
      return new WIDGETS[card.dataset.widget](card, data);
    });
    widgetsBySection.set(section, widgets);
  }
  return widgetsBySection.get(section);
}

function repaint() {
  for (const widget of widgetsOf(current)) widget.paint?.();
}

function showSection() {
  const wanted = sections.find((section) => `#${section.id}` === location.hash) ?? sections[0];
  if (wanted === current) return;
  const wasShown = current !== null;
  current = wanted;
  for (const section of sections) section.hidden = section !== current;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${current.id}` ? "page" : null;
  }
  repaint();
  if (wasShown) current.querySelector("h2").focus({ preventScroll: true });
  scrollTo(0, 0);
}

function setTheme(isDark) {
  root.dataset.theme = isDark ? "dark" : "light";
  document.getElementById("theme").textContent = isDark ? "Light theme" : "Dark theme";
  if (current) repaint();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
document.getElementById("theme").addEventListener("click", () => {
  setTheme(root.dataset.theme !== "dark");
});

for (const link of document.querySelectorAll("a.place")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    location.hash = link.hash;
    showSection();
    for (const widget of widgetsOf(current)) widget.reveal?.(link.dataset);
  });
}

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input")) return;
  event.preventDefault();
  [...current.querySelectorAll("input")].find((input) => input.offsetWidth)?.focus();
});
addEventListener("hashchange", showSection);
addEventListener("resize", repaint);

setTheme(prefersDark.matches);
showSection();
