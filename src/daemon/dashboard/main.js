// Keeps each part of the page fresh, while the page can be seen.

import { Refusal } from "./api.js";
import { byId, empty, explain, update } from "./dom.js";
import { jobs } from "./jobs.js";
import { allocations, gpus } from "./nodes.js";

/**
 * @param {string} id
 * @param {() => Promise<Node[]>} build
 * @param {number} seconds between two looks
 * @returns {() => void} asks for a look now
 */
function keepFresh(id, build, seconds) {
  let [timer, busy, again] = [0, false, false];
  const look = async () => {
    if (busy) return void (again = true);
    clearTimeout(timer);
    if (document.hidden) return;
    [busy, again] = [true, false];
    try {
      update(byId(id), await build());
      byId("offline").hidden = true;
    } catch (error) {
      if (error instanceof Refusal) update(byId(id), [empty(explain(error))]);
      else byId("offline").hidden = false;
    }
    busy = false;
    timer = setTimeout(look, again ? 0 : seconds * 1000);
  };
  document.addEventListener("visibilitychange", look);
  look();
  return look;
}

// Each look at the GPUs is a call to every site's controller.
document.addEventListener("freed", keepFresh("gpus", gpus, 30));
document.addEventListener("changed", keepFresh("allocations", allocations, 2));
document.addEventListener("changed", keepFresh("jobs", jobs, 4));
