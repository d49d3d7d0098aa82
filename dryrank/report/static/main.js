// A suite's timelines are made when their scenarios are first opened.

for (const section of document.querySelectorAll(".run:has(script)")) {
  const scenario = section.closest("details");
  const start = () => (section.timeline ??= new Timeline(section));
  if (scenario && !scenario.open) scenario.addEventListener("toggle", start);
  else start();
}
