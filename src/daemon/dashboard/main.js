// Starts each part of the page.

import { daemon } from "./api.js";
import { byId } from "./dom.js";
import { keepFresh } from "./fresh.js";
import { gpus } from "./gpus.js";
import { jobs } from "./jobs.js";
import { log } from "./log.js";
import { allocations } from "./nodes.js";
import { startPanel } from "./panel.js";
import { plots } from "./plots.js";
import { pools } from "./pools.js";
import { results } from "./results.js";

daemon.addEventListener("change", () => (byId("offline").hidden = !daemon.isSilent));

// Each look at the GPUs is a call to every site's controller.
document.addEventListener("holdings", keepFresh(byId("gpus"), gpus, 30));
document.addEventListener("changed", keepFresh(byId("allocations"), allocations, 2));
document.addEventListener("changed", keepFresh(byId("pools"), pools, 4));
document.addEventListener("changed", keepFresh(byId("jobs"), jobs, 4));
startPanel({ log, plots, results });
