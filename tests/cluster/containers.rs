//! One suite for both runtimes, with images from a real registry.

use std::fs;
use std::path::PathBuf;

use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::world::{World, eventually, finish, put};

on_both_runtimes!(
    an_image_runs_as_it_is_and_lasts_as_long_as_its_allocation,
    two_nodes_clone_and_install_into_one_workdir,
    an_image_is_imported_once_until_it_is_pulled_or_cleaned,
    every_form_of_image_runs,
    a_private_image_needs_its_password_which_is_then_gone,
    a_failed_start_is_explained_and_leaves_nothing,
    no_container_outlives_its_job,
    a_rendered_script_runs_in_its_container,
);

fn cached(w: &World) -> Vec<PathBuf> {
    let files = fs::read_dir(w.local("home/.towline/images")).into_iter().flatten();
    files.map(|file| file.unwrap().path()).collect()
}

/// All sandboxes share enroot's directory, so each marks its own containers.
fn leftovers(w: &World) -> String {
    let mark = w.home.file_name().unwrap().to_str().unwrap();
    let script = format!(
        "find {}/nodes -mindepth 1 -maxdepth 3; for name in $(enroot list); do ls $(enroot info | sed -n 's/^ *ENROOT_DATA_PATH=//p')/$name/{mark}; done",
        w.home.display()
    );
    finish(&mut w.command("sh"), &script).stdout
}

fn mark(w: &World) -> String {
    format!("touch /{}", w.home.file_name().unwrap().to_str().unwrap())
}

fn an_image_runs_as_it_is_and_lasts_as_long_as_its_allocation(runtime: Runtime) {
    let w = runtime.sandbox();
    let registry = Registry::start(&w, None);
    registry.push(
        "lab/cuda:12 busybox NVIDIA_VISIBLE_DEVICES=all OWN=image BOTH=image TORCH_HOME=/torch",
    );
    let profile = w.local("home/.bash_profile");
    put(
        &profile,
        format!(
            "{}export OWN=host PYTHONPATH=/host TMPDIR={}\n",
            fs::read_to_string(&profile).unwrap(),
            w.project("").display()
        ),
    );
    put(&w.home.join("data/set"), "shared\n");
    w.write("data", "sent\n");
    let (home, data) = (w.local("home"), w.home.join("data"));
    let (home, data, host) = (home.display(), data.display(), &registry.host);
    w.settings(&format!("slurm: {{container_mounts: {{/ro: {data}}}}}"));
    w.write(
        "task.yaml",
        format!(
            "num_nodes: 2\nworkdir: .\nresources: {{accelerators: H100:2, image_id: 'docker:{host}/lab/cuda:12'}}\n\
             envs: {{BOTH: task, PIP_CACHE_DIR: /pip}}\nfile_mounts: {{/in/data: data}}\n\
             volumes: {{/rw: {{host_path: {data}, mode: rw}}}}\n\
             setup: sudo -E RANK=$SKYPILOT_SETUP_NODE_RANK sh -c 'echo $RANK >/installed'\n\
             run: |\n  echo $(cat /installed) $(id -u) $PWD $HOME $(cat ~/.tool /in/data /ro/set) $(tool) $PATH $OWN $BOTH $PYTHONPATH\n  \
             echo $HF_HOME $TORCH_HOME $PIP_CACHE_DIR $(ls {home}/.bash_profile)\n  \
             touch /rw/new out $(mktemp) && ! touch /ro/other 2>/dev/null"
        ),
    );
    // Apptainer appends the standard directories as it converts an image.
    let more = if runtime == Runtime::Apptainer {
        ":/usr/local/sbin:/usr/local/bin:/usr/sbin:/sbin"
    } else {
        ""
    };
    let seen = |rank| {
        format!(
            "{rank} 0 /root/sky_workdir /root own sent shared tool /opt/tool:/usr/bin:/bin{more} image task"
        )
    };
    let caches = format!("{home}/.cache/huggingface /torch /pip {home}/.bash_profile");
    let launched = w.ok("launch -y -c dev task.yaml").says("importing the image");
    assert_eq!(launched.sorted_lines(), [&caches, &caches, &seen(0), &seen(1)]);
    let again = w.run("exec dev --num-nodes 2", "echo $(cat /installed) $CUDA_VISIBLE_DEVICES");
    assert_eq!(again.sorted_lines(), ["0 0,1", "1 0,1"]);
    assert_eq!(w.run("exec dev --gpus H100:1", "echo $CUDA_VISIBLE_DEVICES").lines(), ["0"]);
    w.tow("exec dev", &["exit 7"]).exits(100).says("exit code 7");
    w.run(
        "exec dev -d",
        "trap 'sleep 1; echo saved >out; exit' TERM; : >trapped; sleep 600 & wait",
    );
    let workdir = w.workdir("dev");
    eventually(|| workdir.join("trapped").exists());
    w.ok("cancel -ay dev");
    assert_eq!(fs::read_to_string(workdir.join("out")).unwrap(), "saved\n");
    w.ok("down -y dev");
    assert!(workdir.join("out").exists() && w.home.join("data/new").exists());
    let on_cpus = w.run(&format!("launch -y --image-id docker:{host}/lab/cuda:12"), "tool");
    assert_eq!(on_cpus.lines(), ["tool"]);
}

/// A package with a build backend of its own, so that pip needs no index.
fn clone_and_install(w: &World, flags: &str) {
    let backend = "import os, zipfile\ndef build_editable(into, *_, **__):\n    name = 'pkg-1-py3-none-any.whl'\n    \
        with zipfile.ZipFile(os.path.join(into, name), 'w') as wheel:\n        wheel.writestr('pkg.pth', os.getcwd())\n        \
        wheel.writestr('pkg-1.dist-info/METADATA', 'Metadata-Version: 2.1\\nName: pkg\\nVersion: 1')\n        \
        wheel.writestr('pkg-1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true')\n        \
        wheel.writestr('pkg-1.dist-info/RECORD', '')\n    return name\nbuild_wheel = build_editable\n";
    let origin = w.local("home/origin");
    put(&origin.join("backend.py"), backend);
    put(&origin.join("pkg.py"), "print('imported')");
    put(
        &origin.join("pyproject.toml"),
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']",
    );
    w.ssh("cd ~/origin && git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a").exits(0);
    w.write(
        "task.yaml",
        format!(
            "num_nodes: 2\nsetup: |\n  git clone -q {} repo || true\n  cd repo && pip install -q --no-index -e .\n\
             run: cd / && python3 -c 'import pkg'",
            origin.display()
        ),
    );
    let ran = w.ok(&format!("launch -y -c dev task.yaml {flags}"));
    assert_eq!(ran.lines().iter().filter(|line| **line == "imported").count(), 2);
}

fn two_nodes_clone_and_install_into_one_workdir(runtime: Runtime) {
    let w = runtime.sandbox();
    let registry = Registry::start(&w, None);
    registry.push("python:3 python");
    clone_and_install(&w, &format!("--image-id docker:{}/python:3", registry.host));
}

#[test]
fn two_nodes_clone_and_install_on_the_host() {
    clone_and_install(&World::sandbox(), "");
}

fn an_image_is_imported_once_until_it_is_pulled_or_cleaned(runtime: Runtime) {
    let w = runtime.sandbox();
    let registry = Registry::start(&w, None);
    registry.push("app:latest busybox VERSION=old");
    let launch = |flags: &str| {
        let line = format!("launch -y --image-id docker:{}/app {flags}", registry.host);
        w.run(&line, "echo $VERSION").lines().concat()
    };
    std::thread::scope(|threads| {
        for name in ["a", "b", "c"] {
            threads
                .spawn(move || assert_eq!(launch(&format!("-c {name} --num-nodes 2")), "oldold"));
        }
    });
    let (fetches, first) = (registry.fetches(), cached(&w));
    assert_eq!(first.len(), 1, "{first:?}");
    registry.push("app:latest busybox VERSION=new");
    assert_eq!(launch("-c d"), "old");
    assert_eq!(launch("-c e --pull"), "new");
    assert_eq!(launch("-c f"), "new");
    assert_eq!(registry.fetches(), 2 * fetches);

    w.ok("clean --dryrun --images").says("app:latest");
    finish(w.command(crate::world::TOW).arg("clean"), "\n").exits(1).says("nothing was deleted");
    put(&w.local("home/.towline/images/mine.sqsh"), "");
    w.ok("clean -y --images").says("Freed");
    assert_eq!(cached(&w), [w.local("home/.towline/images/mine.sqsh")]);
    assert_eq!(w.run("exec a", "echo $VERSION").lines(), ["old"]);
    w.ok("down -ay");

    w.write("file", "");
    let unusable = format!("--config slurm.image_cache={}/below", w.project("file").display());
    assert_eq!(launch(&unusable), "new");
    assert_eq!(launch("--config slurm.image_cache=none"), "new");
    assert_eq!(cached(&w).len(), 1);
}

fn every_form_of_image_runs(runtime: Runtime) {
    let w = runtime.sandbox();
    let registry = Registry::start(&w, None);
    let digest = registry.push("a/b:1 busybox VERSION=pinned");
    registry.push("a/b:1 busybox VERSION=moved");
    let launch = |image: &str, flags: &str| {
        w.write("task.yaml", format!("resources: {{image_id: {image}}}\nrun: echo $VERSION"));
        w.ok(&format!("launch -y task.yaml {flags}")).lines().concat()
    };
    let host = &registry.host;
    assert_eq!(launch(&format!("'docker:{host}/a/b:1@{digest}'"), ""), "pinned");
    let file = cached(&w).remove(0);
    assert_eq!(launch(&format!("'{}'", file.display()), ""), "pinned");
    let by_site = format!("{{local: 'docker:{host}#a/b:1', other: 'docker:x'}}");
    assert_eq!(
        launch(&by_site, "--config slurm.image_import=login --config slurm.image_uri=docker"),
        "moved"
    );
    w.ok(&format!("check --deep --image-id docker:{host}/a/b:1 -v")).says("a/b:1 ran");

    // A file as enroot makes them, whose variables are in /etc/environment.
    let script = "cd ~ && mkdir -p fs/bin fs/etc && cp --parents /bin/busybox $(ldd /bin/busybox | grep -o '/[^ ]*') fs && \
         for a in sh sleep mkdir env rm chmod cat; do ln -s busybox fs/bin/$a; done && \
         printf 'PATH=/bin\\nVERSION=it is \"a\" file\\n' >fs/etc/environment && mksquashfs fs hand.sqsh -quiet -all-root";
    w.ssh(script).exits(0);
    assert_eq!(launch("'docker:~/hand.sqsh'", ""), "it is \"a\" file");
}

fn a_private_image_needs_its_password_which_is_then_gone(runtime: Runtime) {
    let w = runtime.sandbox();
    let password = "$(touch pwned) \"hunter\\2";
    let registry = Registry::start(&w, Some(password));
    registry.push("team/app:1 busybox");
    let launch = |password: &str, flags: &str| {
        let line = format!(
            "launch -y --image-id docker:team/app:1 --env SKYPILOT_DOCKER_USERNAME=me --env SKYPILOT_DOCKER_SERVER={} {flags}",
            registry.host
        );
        w.tow(&line, &["--env", &format!("SKYPILOT_DOCKER_PASSWORD={password}"), "tool"])
    };
    launch("wrong", "").exits(100).says("did not start").says("SKYPILOT_DOCKER_USERNAME");
    assert_eq!(
        launch(password, "--num-nodes 2 --config slurm.image_cache=none").exits(0).lines(),
        ["tool"; 2]
    );
    assert_eq!(launch(password, "").exits(0).lines(), ["tool"]);
    let search = format!(
        "grep -rlsa 'hunte[r]' {0}/.towline {0}/nodes/*/registry /proc/[0-9]*/cmdline; find {0} -name pwned",
        w.home.display()
    );
    assert_eq!(finish(&mut w.command("sh"), &search).stdout, "");
    w.tow("launch -y --image-id docker:a --env SKYPILOT_DOCKER_USERNAME=me true", &[])
        .exits(1)
        .says("incomplete");
}

fn a_failed_start_is_explained_and_leaves_nothing(runtime: Runtime) {
    let w = runtime.sandbox();
    let (registry, image) = Registry::with_busybox(&w);
    let absent = format!("--image-id docker:{}/lab/box:2", registry.host);
    let own_words = if runtime == Runtime::Pyxis { "404 Not Found" } else { "manifest unknown" };
    for (flags, words) in [
        (absent.clone(), [own_words, "no such image or tag"]),
        ("--image-id docker:/absent.sqsh".into(), ["/absent.sqsh", "compute nodes share"]),
        (
            format!("{image} --config slurm.container_mounts./b=/absent"),
            ["/absent", "check `volumes`"],
        ),
    ] {
        let ran = w.tow(&format!("launch -y --num-nodes 2 {flags}"), &["echo on the host"]);
        assert_eq!(ran.exits(100).says("did not start").says(words[0]).says(words[1]).stdout, "");
        assert_eq!((w.squeue("%i"), leftovers(&w)), (String::new(), String::new()));
    }
    w.tow(&format!("launch -y {absent} --config slurm.image_import=login true"), &[])
        .exits(1)
        .says(own_words);
    for path in ["/a,b", "/a:b", "/a b", "/a`id`", "/a\"b"] {
        w.write("task.yaml", format!("volumes: {{/in: {{host_path: '{path}'}}}}"));
        w.tow(&format!("launch -y task.yaml {image}"), &[]).exits(1).says("cannot mount");
    }
    assert_eq!(cached(&w).len(), 1);
}

fn no_container_outlives_its_job(runtime: Runtime) {
    let scopes: &[&str] = match runtime {
        Runtime::Pyxis => &["container_scope=job", "container_scope=global"],
        Runtime::Apptainer => &[""],
    };
    for scope in scopes {
        let w = runtime.sandbox_with(scope);
        let (_registry, image) = Registry::with_busybox(&w);
        let endings = ["", "scancel --me", "scontrol update job=$(squeue -ho %i) EndTime=now+1"];
        for (index, ending) in endings.iter().enumerate() {
            w.run(&format!("launch -y -c a{index} --time 10 --num-nodes 2 {image}"), &mark(&w));
            w.ok(&format!("exec a{index} -d sleep 600"));
            assert_ne!(leftovers(&w), "");
            match ending.is_empty() {
                true => w.ok(&format!("down -y a{index}")),
                false => w.ssh(ending).exits(0),
            };
            eventually(|| w.squeue("%i").is_empty());
            assert_eq!(leftovers(&w), "", "{scope} {ending}");
        }
    }
}

fn a_rendered_script_runs_in_its_container(runtime: Runtime) {
    let w = runtime.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    let script =
        w.run(&format!("render --num-nodes 2 {image}"), &format!("{}; tool >>out", mark(&w)));
    put(&w.local("home/job/task.sbatch"), script.stdout);
    w.ssh(". ~/.bash_profile; cd ~/job && sbatch --wait --output=log task.sbatch || { cat log; false; }").exits(0);
    assert_eq!(fs::read_to_string(w.local("home/job/out")).unwrap(), "tool\ntool\n");
    assert_eq!(leftovers(&w), "");
}

/// A script stands in for the driver's nvidia-smi.
#[test]
fn apptainer_brings_the_drivers_tools_and_the_sites_binds() {
    let w = Runtime::Apptainer.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    let smi = w.local("home/bin/nvidia-smi");
    put(&smi, "#!/bin/sh\necho driver");
    crate::world::chmod(&smi, 0o755);
    w.write("set", "bound\n");
    let profile = w.local("home/.bash_profile");
    let bind = format!("export APPTAINER_BIND={}:/site/data\n", w.project("").display());
    put(&profile, fs::read_to_string(&profile).unwrap() + &bind);
    let ran = w.run(&format!("launch -y --gpus H100 {image}"), "nvidia-smi; cat /site/data/set");
    assert_eq!(ran.lines(), ["driver", "bound"]);
}

/// Holds the Pyxis scripts where Pyxis cannot run.
#[test]
fn the_script_for_pyxis_is_as_reviewed() {
    let w = World::bare();
    w.write(
        "task.yaml",
        "num_nodes: 2\nresources: {accelerators: H100:8, image_id: 'docker:nvcr.io/nvidia/pytorch:24.12-py3'}\n\
         envs: {NVIDIA_DISABLE_REQUIRE: 1}\nvolumes: {/data: {host_path: /shared/data}}\nrun: python train.py",
    );
    let script = w.ok("render --hold task.yaml").stdout;
    let (from, to) = (script.find("image=").unwrap(), script.find("\njob=").unwrap());
    let (start, end) =
        (script.find("# Pyxis:").unwrap(), script.find("# The head's end of the workers").unwrap());
    insta::with_settings!({snapshot_path => "../../fixtures/expected", prepend_module_to_snapshot => false}, {
        insta::assert_snapshot!("pyxis", format!("{}{}", &script[from..to], &script[start..end]));
    });
}
