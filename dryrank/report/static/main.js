// A suite's timelines are made when their scenarios are first opened.

for (const section of document.querySelectorAll(".run")) {
  const chapter = section.closest("details");
  const start = () => (section.timeline ??= new Timeline(section));
  if (chapter && !chapter.open) chapter.addEventListener("toggle", start);
  else start();
}
