//! The examples that need no download, run as their first lines say.

use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::world::{Ran, TOW, World, finish};

on_both_runtimes!(the_container_example_runs);

pub fn example(w: &World, name: &str, line: &str) -> Ran {
    let directory = format!("{}/examples/{name}", env!("CARGO_MANIFEST_DIR"));
    finish(w.command(TOW).current_dir(directory).args(line.split(' ')), "").exits(0)
}

#[test]
fn the_small_examples_run() {
    let w = World::sandbox();
    example(&w, "cpu", "launch -y -c cpu task.yaml").says("given me 2 CPUs");
    example(&w, "gpu", "launch -y -c gpu task.yaml").says("my GPUs are 0,1");
    example(&w, "hello", "launch -y -c hello task.yaml").says("hello from rank 1 of 2");
    example(&w, "pipeline", "jobs launch -y task.yaml").says("training on 1000 lines");
    example(&w, "sweep", "jobs launch -y task.yaml --sweep LR=0.01,0.1,0.5").says("3 succeeded");
    w.ok("jobs gather train results");
    assert_eq!(std::fs::read_to_string(w.project("results/4/loss.txt")).unwrap(), "0.0\n");
    example(&w, "dev", "validate task.yaml");
}

fn the_container_example_runs(runtime: Runtime) {
    let w = runtime.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    example(&w, "container", &format!("launch -y -c box task.yaml {image}"))
        .says("what setup installs stays")
        .says("I am root, in /root/sky_workdir, with GPU 0");
}
