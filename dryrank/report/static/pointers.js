// What a mouse, a touchpad and fingers do on a canvas of the timeline.

function followPointers(canvas, timeline) {
  const pointers = new Map(); // the latest event of each that is down
  let [startX, hasMoved] = [0, false];
  canvas.addEventListener("pointerdown", (event) => {
    [startX, hasMoved] = [event.clientX, pointers.size > 0];
    pointers.set(event.pointerId, event);
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    const last = pointers.get(event.pointerId);
    if (!last) return void (canvas.style.cursor = timeline.itemAt(event) ? "pointer" : "");
    hasMoved ||= Math.abs(event.clientX - startX) > 3;
    if (!hasMoved) return;
    pointers.set(event.pointerId, event);
    const other = [...pointers.values()].find((it) => it !== event);
    if (!other) return timeline.pan((last.clientX - event.clientX) / canvas.clientWidth);
    const spread = (it) => Math.max(Math.hypot(it.clientX - other.clientX, it.clientY - other.clientY), 10);
    timeline.zoom(spread(last) / spread(event), timeline.placeAt(other));
  });
  canvas.addEventListener("pointerup", (event) => {
    if (pointers.delete(event.pointerId) && !hasMoved) timeline.choose(timeline.itemAt(event));
  });
  canvas.addEventListener("lostpointercapture", (event) => pointers.delete(event.pointerId));
  // Otherwise the browser takes a slanted pinch for scrolling, and cancels its pointers.
  canvas.addEventListener("touchmove", (event) => event.touches.length > 1 && event.cancelable && event.preventDefault(), { passive: false });
  // The wheel scrolls the page, until the user has clicked into the timeline.
  canvas.addEventListener("wheel", (event) => {
    const isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
    const isZooming = event.ctrlKey || event.metaKey || (timeline.part("chart").matches(":focus") && timeline.height < innerHeight * 0.8);
    if (!isSideways && !isZooming) return;
    event.preventDefault();
    if (isSideways) timeline.pan(event.deltaX / canvas.clientWidth);
    else timeline.zoom(Math.exp(clamp(event.deltaY * (event.deltaMode ? 16 : 1), -50, 50) / 150), timeline.placeAt(event));
  }, { passive: false });
}
