//! What a container gets of the GPU driver and the network adapters. No such hardware is needed:
//! files stand in for the driver's, and a hook records what enroot's own hooks would be told.

use std::io::Write;
use std::path::Path;

use crate::registry::{Registry, Runtime};
use crate::world::{TOW, World, chmod, finish, put};

/// Starts the sandbox in a mount namespace in which `mount` has been run. False, with a word, if
/// this user may not.
fn up_with_mount(w: &World, mount: &str, pyxis: &str) -> bool {
    let within = |script: &str| {
        let mut unshare = w.command("unshare");
        finish(unshare.args(["--mount", "sh", "-c", script, TOW]).env("TOW_TEST_PYXIS", pyxis), "")
    };
    let tried = within(mount);
    if tried.code != 0 {
        let _ = writeln!(std::io::stderr(), "skipping what needs a mount: {}", tried.stderr.trim());
        return false;
    }
    within(&format!("{mount} && exec \"$0\" local up")).exits(0);
    true
}

#[test]
fn apptainer_brings_the_files_of_egl_and_vulkan() {
    let w = World::bare();
    let files = [
        "usr/share/glvnd/egl_vendor.d/10_nvidia.json",
        "usr/share/vulkan/icd.d/nvidia_icd.json",
        "etc/vulkan/icd.d/nvidia_icd.json",
    ];
    files.iter().for_each(|file| put(&w.project(file), format!("{file}\n")));
    let mount = "mount -t overlay -o lowerdir=usr/share:/usr/share driver /usr/share && \
                 mount -t overlay -o lowerdir=etc:/etc driver /etc";
    if !up_with_mount(&w, mount, "") {
        return;
    }
    Runtime::Apptainer.prepare(&w);
    w.wrap("nvidia-smi", "true");
    let (_registry, image) = Registry::with_busybox(&w);
    let ran =
        w.run(&format!("launch -y --gpus H100 {image}"), &format!("cd /; cat {}", files.join(" ")));
    assert_eq!(ran.lines(), files);
}

#[test]
fn check_warns_of_a_pyxis_before_0_15() {
    let w = World::sandbox();
    w.wrap("srun", "echo --container-image");
    w.ok("check").says("Pyxis is older than 0.15");
    w.wrap("srun", "echo --container-image --container-env");
    assert!(!w.ok("check").stdout.contains("older"));
}

mod pyxis {
    use super::*;

    #[test]
    #[ignore = "needs Pyxis: set TOW_TEST_PYXIS to its spank_pyxis.so"]
    fn hooks_are_asked_for_infiniband_and_the_images_capabilities() {
        let w = World::bare();
        let hooks = ["/etc/enroot/hooks.d", "/usr/local/etc/enroot/hooks.d"];
        let hooks = hooks.into_iter().find(|dir| Path::new(dir).exists()).unwrap();
        finish(w.command("sh").args(["-c", "mkdir hooks && cp $0/10-* hooks", hooks]), "").exits(0);
        // As in enroot's own hooks, the environment beats the container's file, where the last line wins.
        let record = "#!/bin/bash\nfor name in MELLANOX_VISIBLE_DEVICES NVIDIA_DRIVER_CAPABILITIES; do\n\
                      echo -n \"[${!name-$(sed -n \"s/^$name=//p\" \"$ENROOT_ENVIRON\" | tail -n 1)}]\"\n\
                      done >\"$ENROOT_ROOTFS/asked\"; echo >>\"$ENROOT_ROOTFS/asked\"";
        w.write("hooks/99-record.sh", record);
        chmod(&w.project("hooks/99-record.sh"), 0o755);
        let plugin = std::env::var("TOW_TEST_PYXIS").unwrap();
        if !up_with_mount(&w, &format!("mount --bind hooks {hooks}"), &plugin) {
            return;
        }
        w.wrap("nvidia-container-cli", "true");
        let (registry, plain) = Registry::with_busybox(&w);
        registry.push("lab/box:gl busybox NVIDIA_DRIVER_CAPABILITIES=graphics");
        let (graphics, uncached) =
            (plain.replace("box:1", "box:gl"), "--config slurm.image_cache=none");
        let asked = |flags: String| {
            let ran = w.run(&format!("jobs launch -y --gpus H100 {flags}"), "cat /asked");
            Vec::from_iter(ran.lines().into_iter().filter(|line| line.starts_with('['))).join(" ")
        };
        assert_eq!(
            asked(format!("--num-nodes 2 {plain}")),
            ["[all][compute,utility]"; 2].join(" ")
        );
        assert_eq!(asked(format!("{plain} {uncached}")), "[][compute,utility]");
        assert_eq!(asked(graphics.clone()), "[][graphics]");
        assert_eq!(asked(format!("{graphics} {uncached}")), "[][graphics]");
        let own = "--env MELLANOX_VISIBLE_DEVICES=none --env NVIDIA_DRIVER_CAPABILITIES=video";
        assert_eq!(asked(format!("--num-nodes 2 {graphics} {own}")), "[none][video] [none][video]");
        let settings = w.local("home/.config/enroot/environ.d/site.env");
        put(&settings, "MELLANOX_VISIBLE_DEVICES=0\n");
        assert_eq!(asked(format!("--num-nodes 2 {graphics}")), "[0][graphics] [0][graphics]");
    }
}
