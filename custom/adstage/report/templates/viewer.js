for (const stack of document.querySelectorAll(".stack")) {
  const slider = stack.querySelector("input"), places = stack.dataset.places.split(",");
  const show = () => {
    for (const pane of stack.querySelectorAll("svg")) pane.viewBox.baseVal.y = slider.value * pane.viewBox.baseVal.height;
    stack.querySelector("output").value = places[slider.value];
  };
  slider.addEventListener("input", show);
  for (const pane of stack.querySelectorAll("svg")) pane.addEventListener("wheel", event => {
    const before = slider.value;
    slider.valueAsNumber += Math.sign(event.deltaY);
    if (slider.value !== before) event.preventDefault();
    show();
  }, { passive: false });
  show();
}
