//! Programs that start others: srun, sbatch, mpirun, and those of the training libraries.

use std::fs;

use crate::examples::example;
use crate::gateway::sh;
use crate::production::Production;
use crate::registry::{Registry, Runtime, on_both_runtimes};
use crate::world::{Ran, World, eventually, put};

on_both_runtimes!(mpi_runs_in_containers, a_container_that_srun_starts_has_only_its_jobs_gpus);

/// Open MPI otherwise refuses root, and takes the sandbox's two nodes for one with shared memory.
const MPI_PROFILE: &str = "PATH=$HOME/bin:$PATH
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=lo PMIX_MCA_gds=hash
export OMPI_MCA_oob_tcp_if_include=lo OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_pml=ob1\n";

/// The `rank R of N` that each process printed.
fn ranks(ran: &Ran) -> Vec<String> {
    let own = ran.lines().into_iter().filter(|line| line.starts_with("rank "));
    let mut all: Vec<_> =
        own.map(|line| line.split(' ').take(4).collect::<Vec<_>>().join(" ")).collect();
    all.sort();
    all.iter().map(|line| line.trim_end_matches(':').into()).collect()
}

fn world_of(size: u32) -> Vec<String> {
    (0..size).map(|rank| format!("rank {rank} of {size}")).collect()
}

#[test]
fn mpi_spans_the_nodes_on_a_site_with_a_default_pmi() {
    let w = Production::start("MpiDefault=pmix");
    put(&w.local("home/.bash_profile"), MPI_PROFILE);
    let mut expected = [world_of(2), world_of(4), world_of(4)].concat();
    expected.sort();
    assert_eq!(ranks(&example(&w, "mpi", "launch -y -c dev task.yaml")), expected);
    assert_eq!(ranks(&sh(&w, "ssh dev-worker1 'mpirun $TOW_WORKDIR/hello'")), world_of(2));
    assert_eq!(ranks(&w.ok("exec dev srun ./hello")), world_of(2));
    let pmi =
        w.run("exec dev --num-nodes 2", "echo pmi $(env | grep -cE '^PMIX?_(RANK|NAMESPACE)')");
    assert_eq!(pmi.lines(), ["pmi 0"; 2]);
}

/// The image gets this computer's MPI through mounts.
fn mpi_runs_in_containers(runtime: Runtime) {
    let w = runtime.sandbox();
    put(&w.local("home/.bash_profile"), MPI_PROFILE);
    let (_registry, image) = Registry::with_busybox(&w);
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/mpi/hello.c");
    w.ssh(&format!("mpicc -o ~/hello {source}")).exits(0);
    let shared = ["/usr", "/lib", "/lib64", "/etc/alternatives", "/etc/openmpi"];
    let volumes = shared.map(|path| format!("{path}: {{host_path: {path}}}")).join(", ");
    let hello = w.local("home/hello").display().to_string();
    w.write(
        "one.yaml",
        format!(
            "volumes: {{{volumes}}}\nrun: env -u SLURM_JOBID mpirun --allow-run-as-root --oversubscribe -np 2 {hello}"
        ),
    );
    assert_eq!(ranks(&w.ok(&format!("jobs launch -y one.yaml {image}"))), world_of(2));

    let mounts = shared.map(|path| format!("{path}:{path}")).join(",");
    let images = "$TOW_REAL_HOME/.towline/images";
    let run = match runtime {
        // The sandbox's nodes share a disk, so only one of them unpacks the image.
        Runtime::Pyxis => format!(
            "srun -N1 --container-image=$(echo {images}/*.sqsh) --container-name=mpi$$ true
  srun --mpi=pmix --container-name=mpi$$ --container-mounts={mounts},{hello}:{hello} {hello}
  enroot remove -f pyxis_mpi$$"
        ),
        // PMIx checks the uid, which the tests' wrapper of apptainer would change for root.
        Runtime::Apptainer => format!(
            "srun --mpi=pmix $( ((UID)) || echo unshare -Ur) apptainer -s exec --bind {mounts} {images}/*.sif {hello}"
        ),
    };
    w.write("two.yaml", format!("num_nodes: 2\nrun_on: head\nrun: |\n  {run}"));
    assert_eq!(ranks(&w.ok("jobs launch -y two.yaml")), world_of(2));
}

#[test]
fn a_task_starts_once_or_on_every_node_or_many_times_on_each() {
    let w = Production::start("");
    let task = "num_nodes: 2\nresources: {accelerators: H100:2}\nsetup: echo setup $SKYPILOT_SETUP_NODE_RANK\n";
    w.write("head.yaml", format!("{task}run_on: head\nrun: srun printenv SLURMD_NODENAME"));
    w.write("many.yaml", format!("{task}per_host: {{gpu: 2}}\nrun: echo $RANK $LOCAL_RANK $NODE_RANK $WORLD_SIZE $CUDA_VISIBLE_DEVICES"));
    let many = ["0 0 0 4 0,1", "1 1 0 4 0,1", "2 0 1 4 0,1", "3 1 1 4 0,1", "setup 0", "setup 1"];
    for command in ["jobs launch -y", "launch -y -c dev"] {
        let ran = w.ok(&format!("{command} head.yaml"));
        assert_eq!(ran.sorted_lines(), ["node1", "node2", "setup 0", "setup 1"]);
        assert!(!ran.stderr.contains("would run everything"));
        assert_eq!(
            w.ok(&format!("{command} many.yaml")).says("(host=1,gpu=0, rank=2)").sorted_lines(),
            many
        );
    }
    let step = "[ $NODE_RANK != 0 ] || srun sh -c 'echo ${NODE_RANK-none} $SLURM_NTASKS_PER_NODE'";
    assert_eq!(w.run("exec dev --num-nodes 2", step).lines(), ["none 1"; 2]);
    assert_eq!(w.ok("exec dev many.yaml").sorted_lines(), many[..4]);

    // Its ranks hold their nodes' GPUs, so a job that names one waits.
    w.write(
        "hold.yaml",
        format!("{task}per_host: {{gpu: 2}}\nrun: until [ -e go ]; do sleep 0.1; done"),
    );
    w.ok("exec dev -d hold.yaml");
    w.ok("exec dev -d --gpus H100:1 true");
    eventually(|| w.states("dev")[4..] == ["RUNNING", "PENDING"]);
    put(&w.workdir("dev").join("go"), "");
    eventually(|| w.states("dev")[4..] == ["SUCCEEDED"; 2]);

    w.run("exec dev --num-nodes 2", "#SBATCH --time=5\nsrun true")
        .says("run_on: head")
        .says("only comments");
    w.write("four.yaml", "num_nodes: 2\nper_host: {gpu: 2}\nrun: srun true");
    w.ok("validate four.yaml").says("starts 4 times").says("in place of `per_host`");
    w.write("both.yaml", "run_on: head\nper_host: {gpu: 2}\nrun: 'true'");
    w.tow("validate both.yaml", &[]).exits(1).says("keep one of them");
    w.write("bad.yaml", "run_on: tail\nper_host: {host: 2, gpu: 0}\nrun: 'true'");
    w.tow("validate bad.yaml", &[])
        .exits(1)
        .says("head")
        .says("cannot name a dimension")
        .says("from 1 to");
}

#[test]
fn srun_in_a_job_has_only_that_jobs_gpus() {
    for w in [&World::sandbox(), &*Production::start("")] {
        w.ok("launch -y -c dev --num-nodes 2 --gpus H100:4");
        w.run("exec dev -d --gpus H100:1", "echo $SLURM_JOB_GPUS >first; sleep 600");
        let first = w.workdir("dev").join("first");
        eventually(|| fs::read_to_string(&first).is_ok_and(|text| text == "0\n"));
        let show = "sh -c 'echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES'";
        let inner = |flags: &str, options: &str| {
            w.run(
                &format!("exec dev {flags}"),
                &format!("[ $NODE_RANK != 0 ] || srun {options} {show}"),
            )
            .sorted_lines()
            .join("; ")
        };
        assert_eq!(inner("--gpus H100:1", ""), "node1 1");
        assert_eq!(inner("--gpus H100:1", "-N 1 --gres gpu:1"), "node1 1");
        assert_eq!(inner("--gpus H100:2", "-n 2 --gpus-per-task=1"), "node1 1; node1 2");
        assert_eq!(inner("--gpus H100:1 --num-nodes 2", ""), "node1 1; node2 0");
        assert_eq!(inner("--gpus H100:4", ""), "node2 0,1,2,3");
        assert_eq!(inner("--gpus H100:1 --num-nodes 2", "--export=NONE"), "node1 1; node2 0");
        for options in ["", "--task-prolog /bin/true"] {
            let each = format!("{options} -n 2 --gpus-per-task=1");
            assert_eq!(inner("--gpus H100:2", &each), "node1 1; node1 2");
            let greedy = w.tow("exec dev --gpus H100:1", &[&format!("srun {each} true")]);
            greedy.exits(100).says("more GPUs than this job has");
        }
    }
}

fn a_container_that_srun_starts_has_only_its_jobs_gpus(runtime: Runtime) {
    let w = runtime.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    w.run(&format!("jobs launch -y {image}"), "true");
    w.ok("launch -y -c dev --gpus H100:2");
    w.run("exec dev -d --gpus H100:1", "sleep 600");
    eventually(|| w.states("dev") == ["RUNNING"]);
    let way_in = match runtime {
        Runtime::Pyxis => "--container-image=$(echo $TOW_REAL_HOME/.towline/images/*.sqsh)",
        Runtime::Apptainer => "apptainer -s exec $TOW_REAL_HOME/.towline/images/*.sif",
    };
    let script = format!("srun {way_in} sh -c 'echo gpu $CUDA_VISIBLE_DEVICES'");
    assert_eq!(w.run("exec dev --gpus H100:1", &script).lines(), ["gpu 1"]);
}

#[test]
fn a_job_that_a_task_submits_gets_none_of_its_request() {
    let w = World::sandbox();
    let inner = "srun echo ran ${SLURM_CPUS_PER_TASK-} ${NODE_RANK-} ${SLURM_OVERLAP-}";
    let script = format!(
        "sbatch -Q -o inner.out --mem-per-cpu=100M --wrap '{inner}; touch done'; until [ -e done ]; do sleep 0.1; done; cat inner.out
         srun printenv SLURM_CPUS_PER_TASK; srun -n 2 echo twice"
    );
    for command in ["launch -y --cpus 4 --memory 1", "jobs launch -y --cpus 4"] {
        assert_eq!(w.run(command, &script).lines(), ["ran", "4", "twice", "twice"]);
    }
    // This sbatch goes round the wrapper.
    let direct = "/usr/bin/sbatch -Q -W -o out --mem-per-cpu=100M --wrap 'srun echo ran'; cat out";
    assert_eq!(w.run("launch -y", direct).lines(), ["ran"]);
    let per_cpu = "launch -y --cpus 2 --memory 1 --config slurm.request_memory=per_cpu";
    assert_eq!(w.run(per_cpu, "echo $SLURM_MEM_PER_CPU").lines(), ["512"]);
}

/// `flags` name an image, or nothing.
fn the_libraries_find_their_ranks(w: &World, flags: &str, head: &str) {
    let bin = std::env::var("TOW_TEST_TORCH").unwrap();
    put(
        &w.local("home/.bash_profile"),
        format!("PATH=$HOME/bin:{bin}:$PATH\nexport GLOO_SOCKET_IFNAME=lo\n"),
    );
    let root = env!("CARGO_MANIFEST_DIR");
    fs::copy(format!("{root}/fixtures/environment/ranks.py"), w.project("ranks.py")).unwrap();
    fs::copy(format!("{root}/examples/lightning/fit.py"), w.project("fit.py")).unwrap();
    let head = format!("num_nodes: 2\nworkdir: .\nresources: {{cpus: 2, memory: 4}}\n{head}");
    w.write("task.yaml", &head);
    w.ok(&format!("launch -y -c dev task.yaml {flags}"));
    let torchrun = "torchrun --nnodes=$SKYPILOT_NUM_NODES --node-rank=$NODE_RANK --master-addr=$MASTER_ADDR --master-port=$MASTER_PORT --nproc-per-node=2";
    let accelerate = "accelerate launch --multi_gpu --num_machines=$SKYPILOT_NUM_NODES --machine_rank=$NODE_RANK --main_process_ip=$MASTER_ADDR --main_process_port=$MASTER_PORT --num_processes=2";
    let mut cases = vec![
        ("", "python fit.py".to_string(), 2),
        ("", format!("{torchrun} ranks.py torch"), 4),
        ("", format!("{accelerate} ranks.py accelerate"), 2),
        ("", "python ranks.py jax".into(), 2),
        ("per_host: {worker: 2}", "python ranks.py torch".into(), 4),
    ];
    for command in ["srun python ranks.py jax-slurm", "srun python fit.py"] {
        cases.extend(flags.is_empty().then(|| ("run_on: head", command.into(), 2)));
    }
    for (field, command, size) in cases {
        w.write("task.yaml", format!("{head}\n{field}\nrun: PATH={bin}:$PATH; {command}"));
        assert_eq!(
            ranks(&w.ok(&format!("exec dev task.yaml {flags}"))),
            world_of(size),
            "{command}"
        );
    }
}

#[test]
#[ignore = "needs PyTorch, Lightning, accelerate and JAX: set TOW_TEST_TORCH to a python3's directory that has them"]
fn torch_lightning_accelerate_and_jax_run_on_the_host() {
    let w = Production::start("");
    the_libraries_find_their_ranks(&w, "", "");
    let ran = example(&w, "lightning", "jobs launch -y task.yaml").says("found the slope 3.0");
    assert_eq!(ranks(&ran), world_of(2));
}

/// The image gets the libraries through mounts.
#[test]
#[ignore = "needs PyTorch, Lightning, accelerate and JAX: set TOW_TEST_TORCH to a python3's directory that has them"]
fn torch_lightning_accelerate_and_jax_run_in_a_container() {
    let runtime = if std::env::var_os("TOW_TEST_PYXIS").is_some() {
        Runtime::Pyxis
    } else {
        Runtime::Apptainer
    };
    let w = runtime.sandbox();
    let (_registry, image) = Registry::with_busybox(&w);
    // MASTER_PORT follows the job id, and other tests' sandboxes share this computer's ports.
    w.ssh("sbatch -Q -o /dev/null --wrap true").exits(0);
    let prefix = format!("{}/..", std::env::var("TOW_TEST_TORCH").unwrap());
    let prefix = fs::canonicalize(prefix).unwrap().display().to_string();
    let volumes =
        ["/usr", "/lib", "/lib64", &prefix].map(|path| format!("{path}: {{host_path: {path}}}"));
    the_libraries_find_their_ranks(&w, &image, &format!("volumes: {{{}}}", volumes.join(", ")));
}
