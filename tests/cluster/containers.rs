use crate::world::{World, finish};

#[test]
#[ignore = "needs Pyxis: set TOW_TEST_PYXIS to spank_pyxis.so and TOW_TEST_IMAGE to a .sqsh, and pass --ignored"]
fn a_container_lasts_as_long_as_its_allocation() {
    let [plugin, image] =
        ["TOW_TEST_PYXIS", "TOW_TEST_IMAGE"].map(|name| std::env::var(name).unwrap());
    let w = World::sandbox_with(&[("TOW_TEST_PYXIS", &plugin)]);
    w.write("data", "sent\n");
    w.write(
        "task.yaml",
        format!(
            "num_nodes: 2\nworkdir: .\nresources: {{accelerators: H100:2, image_id: 'docker:{image}'}}\nfile_mounts: {{/in/data: data}}\n\
             setup: touch /installed\nrun: echo $(id -u) $PWD $CUDA_VISIBLE_DEVICES $(cat /in/data)"
        ),
    );
    assert_eq!(w.ok("launch -y -c dev task.yaml").lines(), ["0 /root/sky_workdir 0,1 sent"; 2]);
    w.ok("exec dev --num-nodes 2 ls /installed data");
    let containers = || {
        finish(w.command("enroot").arg("list"), "").exits(0).stdout.matches("pyxis_tow-").count()
    };
    assert_eq!(containers(), 2);
    w.ok("down -y dev");
    assert_eq!(containers(), 0);
    w.tow("launch -y --image-id docker:/absent.sqsh true", &[]).exits(100).says("did not start");
    assert_eq!(w.squeue("%i"), "");
}
