//! The shell's functions by themselves, with stubs in place of Slurm.

use std::io::Write;
use std::process::Stdio;

use super::blueprint::{COPIER, ENTER, MOUNTER, TOOLS, WORKER};

/// What the program prints, given this input in an empty directory.
#[expect(clippy::disallowed_methods, reason = "the subject is a real shell")]
fn run(program: &[&str], input: &str) -> String {
    let dir = tempfile::tempdir().unwrap();
    let mut command = std::process::Command::new("timeout");
    command.arg("60").args(program).current_dir(&dir).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap()
}

/// The head's functions on two nodes of four GPUs. `job ID NEEDS` submits one, and `hear` takes in workers' lines.
fn head(script: &str) -> Vec<String> {
    let parts = concat!(
        part!("files"),
        part!("node_dirs"),
        part!("workers"),
        part!("job"),
        part!("idle_gpus"),
        part!("hooks"),
        part!("queue")
    );
    let stubs = r#"
TOW_LOG_FILES=1 hold=. nodes=(a b) addresses=(1 2) gres=gpu gpus_per_node=4 cores=8 cpus=8 cpus_per_core=1 ending= workers_are=up
on_request=: on_phase=: on_setup_end=setup_over on_job_end=over on_abandoned=: TOW_CONTAINER=1
exec 3<> <(:)
channels=(1)
journal() { [[ $3 == PENDING ]] || echo "$*"; }
restore_files() { :; }
setup_over() { setting_up=; }
over() { reserve "$1"; close_job "$1" "$outcome"; }
job() { mkdir -p "jobs/$1" && echo "${*:2}" >"jobs/$1/needs" && accept "$1" && schedule; }
hear() { for line; do echo "$line" >&3 && next_event && schedule; done; }
"#;
    let output = run(&["bash"], &format!("{parts}{stubs}{script}"));
    output.lines().filter(|line| *line != "noted").map(String::from).collect()
}

#[test]
fn jobs_that_name_gpus_start_in_order_on_the_first_free_ones() {
    let script = "job 1 1 3 - run 0; job 2 1 2 - run 0; job 3 2 2 - run 0; job 4 1 1 - run 0; job 5 2 0 - run 0; job 6 3 1 - run 0
        cancel 2; hear 'started 1 0 9' 'exited 1 0 0' 'finished 1 0'";
    let expected = [
        "start 1 run 0 3 6 - 0:0,1,2",
        "start 2 run 0 2 4 - 1:0,1",
        "start 5 run 0,1 0 1 - 0: 1:",
        "job 6 FAILED_DRIVER",
        "stop 2 TERM 10",
        "finish 1 end",
        "job 1 SUCCEEDED 0 - 0",
        "start 3 run 0,1 2 4 - 0:0,1 1:2,3",
        "start 4 run 0 1 2 - 0:2",
    ];
    assert_eq!(head(script), expected);
}

#[test]
fn a_job_is_begun_by_only_one_of_two_runners() {
    let earlier = "job 1 1 4 - run 0; job 2 2 4 - run 0; : >restart-2
        hear 'started 1 0 9' 'exited 1 0 0' 'finished 1 0'";
    assert_eq!(
        head(earlier),
        ["start 1 run 0 4 8 - 0:0,1,2,3", "finish 1 end", "job 1 SUCCEEDED 0 - 0"]
    );
    let later = "SLURM_RESTART_COUNT=2; : >restart-2; mkdir -p jobs/{1,2}; echo run-0 9 >jobs/1/ranks; : >jobs/2/began
        job 1 1 0 - run 0; job 2 1 0 - run 0; job 3 1 0 - run 0";
    assert_eq!(
        head(later),
        ["job 1 FAILED_DRIVER", "job 2 FAILED_DRIVER", "start 3 run 0 0 1 - 0:"]
    );
}

#[test]
fn setup_goes_head_first_and_the_first_failure_is_the_jobs() {
    let script = "job 1 2 0 head-first run 0; job 2 1 0 - run 0
        hear 'started 1 0 9' 'exited 1 0 0' 'finished 1 0' 'started 1 1 9' 'exited 1 1 0' 'finished 1 1'
        hear 'started 1 0 9' 'started 1 1 9' 'exited 1 1 7' 'exited 1 0 143' 'finished 1 1' 'finished 1 0'";
    let expected = [
        "start 1 setup 0 0 1 - 0: 1:",
        "finish 1 end",
        "start 1 setup 1 0 1 - 0: 1:",
        "finish 1 end",
        "start 1 run 0,1 0 1 - 0: 1:",
        "start 2 run 0 0 1 - 0:",
        "stop 1 TERM 10",
        "finish 1 end",
        "job 1 FAILED 7 1 - 7",
    ];
    assert_eq!(head(script), expected);
}

/// The first rank's worker ends the phase, and the second's is lost before it does.
#[test]
fn a_rank_that_was_killed_just_before_its_worker_has_not_failed_by_itself() {
    for (exit, expected) in [
        ("137", "job 1 FAILED_DRIVER 137 1 - 137"),
        ("141", "job 1 FAILED_DRIVER 141 1 - 141"),
        ("143", "job 1 FAILED_DRIVER 143 1 - 143"),
        ("137 out_of_memory", "job 1 FAILED 137 1 - 137"),
        ("7", "job 1 FAILED 7 1 - 7"),
    ] {
        let script = format!(
            "job 1 2 0 - run 0; generation=1
             hear 'started 1 0 9' 'started 1 1 9' 'exited 1 1 {exit}' 'exited 1 0 143' 'finished 1 0' 'lost 1'"
        );
        assert_eq!(head(&script).last().unwrap(), expected);
    }
}

/// `waits` shows whether the worker would still have had something to say, had it been killed then.
#[test]
fn a_worker_shows_that_it_outlives_a_signal_that_it_did_not_send() {
    for (before, code, waits) in [
        (":", 137, true),
        (":", 141, true),
        (":", 143, true),
        (":", 1, false),
        ("kill_at[1]=9", 137, false),
    ] {
        let script = format!(
            "{}outlast_signals() {{ :; }}; lacked_memory() {{ false; }}; kill_marked() {{ :; }}
             exec 3<> <(:); node=0 first_pid[1]=9 open_logs[1]=0; {before}
             rank_exited 1 0 {code}; finish_ranks 1 end
             [[ -z ${{first_pid[1]}} ]] || {{ read -r -u 3 line && echo $line && log_closed 1; }}",
            part!("ranks")
        );
        let closed = if waits { "closed 1 9\n" } else { "" };
        assert_eq!(run(&["bash"], &script), format!("exited 1 0 {code} \n{closed}finished 1 0\n"));
    }
}

/// The steward is stopped in the middle of its `read`, and wakes with both a request and its timeout due.
#[test]
fn a_request_that_comes_as_a_read_times_out_is_heard() {
    let script = r#"exec 8<> <(:)
        { : >began; await_sweep; echo "swept $up"; } <&8 &
        until [[ -e began && $(</proc/$!/stat) == *') S '* ]]; do sleep 0.01; done
        tell_stewards up; sleep 0.1
        kill -STOP $!; tell_stewards sweep; sleep 1.1; kill -CONT $!
        wait $!"#;
    let parts = concat!(part!("signals"), part!("container"));
    assert_eq!(run(&["bash"], &format!("{parts}{script}")), "swept 1\n");
}

/// TERM is due by the time that `exit` runs, so its trap comes as the one on EXIT begins.
#[test]
fn a_shell_cleans_up_once_however_term_meets_its_end() {
    for ending in ["exit 0", "kill $$; sleep 1", "exit $(kill $$; echo 0)"] {
        let script = format!(
            "{}clean() {{ kill $$; echo cleaned; }}; at_exit clean; {ending}",
            part!("signals")
        );
        assert_eq!(run(&["bash"], &script), "cleaned\n", "{ending}");
    }
}

#[test]
fn an_interrupted_job_waits_no_longer() {
    for signal in ["kill $own", "{ sleep 0.2; kill $own; } &"] {
        let script = format!(
            "{}(own=$BASHPID; trap interrupted=1 TERM; {signal}\npause 90) &>/dev/null; echo $?",
            part!("states")
        );
        assert_eq!(run(&["bash"], &script), "143\n", "{signal}");
    }
}

/// A minute is made no time, and `sleep` stands in for an srun whose slurmstepd has died.
#[test]
fn a_step_that_never_ends_does_not_keep_the_batch_script() {
    let script = "exec 2>&1 3<> <(:) 8>/dev/null; drop_claim() { :; }
        sleep 600 &>/dev/null & TOW_RUNNER_MINUTE=0 hold=. steward=$! mounters=$! to_mounters=8
        wind_down; leave_buckets; kill $!";
    let parts = concat!(part!("container"), part!("buckets"));
    assert_eq!(
        run(&["bash"], &format!("{parts}{script}")),
        "tow: the step that removes the containers has not ended, and is left to Slurm\n\
         tow: the step that mounts the buckets has not ended, and is left to Slurm\n"
    );
}

/// Ten minutes are 120 ticks.
#[test]
fn a_job_waits_for_its_uploads_only_while_a_mounter_tells_of_them() {
    let script = "mounters_run=1 mounter_nodes=(a) to_mounters=1 on_warning=:
        ping_workers() { :; }; wait_ten() { for _ in {1..120}; do hear tick; done; }
        wait_ten; job 1 1 0 - run 0; hear 'started 1 0 9' 'exited 1 0 0' 'finished 1 0'
        wait_ten; hear uploading; wait_ten; echo waits; hear tick; cat jobs/1/run-0.log";
    assert_eq!(
        head(&format!("{}{script}", part!("buckets")))[2..],
        [
            " flush 1",
            "waits",
            "job 1 FAILED 1 - 0",
            "tow: the step that mounts the buckets does not answer"
        ]
    );
}

/// The clock is set by hand.
#[test]
fn a_worker_that_stops_answering_ends_only_its_own_jobs() {
    let script = "job 1 2 0 - run 0; job 2 1 0 - run 0
        hear 'started 1 0 9' 'started 1 1 9' 'exited 1 0 0' 'exited 1 1 0' 'finished 1 0'
        for _ in {1..50}; do hear tick 'alive 0'; done; echo 'a backlog is no silence'
        for _ in {1..13}; do SECONDS=$((SECONDS + 5)) && hear tick 'alive 0'; done
        has_silent_node && echo ${!live_jobs[*]} lives";
    let mut lines = head(script);
    lines.retain(|line| line != "ping");
    assert_eq!(lines[3..], ["a backlog is no silence", "job 1 SUCCEEDED 0 - 0 0", "2 lives"]);
}

#[test]
fn workers_are_started_again_only_if_slurm_gave_no_answer() {
    let script = r#"
group_nodes() { groups=(a,b); }
worker_command() { command=(bash); }
sleep() { :; }
srun() {
  echo "${*:3:3}" >>calls
  mkdir tried 2>/dev/null && { echo "srun: error: $words" >&2; return 1; }
  echo 'ready 0' && echo 'ready 1' && read -r _
}
for words in 'Unable to create step for job 2: Socket timed out on send/recv operation' 'Invalid generic resource' \
  'Unable to create step for job 2: Memory required by task is not available'; do
  rm -rf tried calls
  start_workers 2>log
  echo "$? $(wc -l <calls) $(sort -u calls)"
  stop_workers
done"#;
    let options = "--nodelist=a,b --nodes=2 --ntasks=2";
    assert_eq!(
        head(script),
        [format!("0 2 {options}"), format!("1 1 {options}"), format!("0 2 {options}")]
    );
}

#[test]
fn a_share_of_the_gpus_is_taken_by_position() {
    for (arguments, expected) in [
        ("' m:0 n:1,3'", "0 5,7 2"),
        ("' n:0,1,2,3' 2", "0 6,7 2"),
        ("' n:0,1,2' 2", "1 6 1"),
        ("' mn:0'", "0  0"),
    ] {
        let script = format!(
            "{}SLURMD_NODENAME=n SLURM_LOCALID=1 CUDA_VISIBLE_DEVICES=4,5,6,7\n\
             tow_take_gpus {arguments}; echo \"$? $CUDA_VISIBLE_DEVICES $SLURM_GPUS_ON_NODE\"",
            part!("gpus")
        );
        assert_eq!(run(&["sh"], &script).trim(), expected, "{arguments}");
    }
}

/// Variables in capitals come from the batch script, and enter.sh has some of its own only in `eval`.
#[test]
fn the_scripts_of_several_parts_pass_shellcheck() {
    for (script, options) in [
        (WORKER, "-s bash"),
        (MOUNTER, "-s bash -e SC2154"),
        (COPIER, "-s bash -e SC2154"),
        (super::pool::DISPATCHER, "-s bash -e SC2154,SC2034"),
        (TOOLS, "-s bash"),
        (ENTER, "-s sh -e SC2034,SC2154"),
    ] {
        let check = format!("shellcheck -e SC2317,SC2153 {options} -; echo $?");
        assert_eq!(run(&["sh", "-c", &check], script), "0\n");
    }
}

#[test]
fn a_cgroup_that_a_container_calls_the_root_is_not_asked_for_memory_kills() {
    let script = r"TOW_CGROUP=1; find_memory_events <<<$'4:memory:/\n0::/'; echo $memory_events";
    assert_eq!(run(&["bash"], &format!("{}{script}", part!("processes"))), "/proc/vmstat\n");
}

/// Nodes share their scratch if `tmpdir` is on shared storage.
#[test]
fn several_nodes_may_offer_one_python_at_once() {
    let script = format!(
        "cat >python.sh <<'SCRIPT'\n{}SCRIPT\n\
         for round in {{1..5}}; do\n\
           for _ in {{1..8}}; do {{ TOW_PYTHON=$round sh python.sh && $round/bin/python3 -c 'print(end=\"\")' || echo failed; }} 2>&1 & done\n\
           wait\n\
         done\n\
         ls -A 5/bin | grep -E '^(\\.|p[yi](thon|p)3?$)' | xargs",
        include_str!("sh/python.sh")
    );
    assert_eq!(run(&["bash"], &script), "pip pip3 python python3\n");
}

/// A process that has set its own limit on file locks is known by its group or its parent, whatever its name.
#[test]
fn a_jobs_processes_are_found_by_their_mark_or_their_group() {
    let script = r#"set -m; cp "$(command -v sleep)" './a) S 1 2 (b'
        (set_mark 1; exec sleep 60) & marked_one=$!
        (set_mark 2; exec sleep 60) & other_job=$!
        './a) S 1 2 (b' 60 & unmarked=$! groups[1]=" $!"
        sleep 60 & stranger=$!
        (set_mark 1; (ulimit -x unlimited; exec setsid sh -c 'sleep 60 & echo $$ $! >pids; wait') & exec sleep 60) &>/dev/null &
        until read -r child grandchild <pids; do sleep 0.01; done 2>/dev/null
        for pid in $(jobs -p); do until [[ $(</proc/$pid/comm) != bash ]]; do sleep 0.01; done; done
        find_marked 1
        for name in marked_one other_job unmarked stranger child grandchild; do [[ " ${marked[*]} " != *" ${!name} "* ]] || echo "$name"; done
        echo "${#marked[@]}"
        exec 2>/dev/null; kill $(jobs -p) $grandchild"#;
    assert_eq!(
        run(&["bash"], &format!("{}{script}", part!("processes"))),
        "marked_one\nunmarked\nchild\ngrandchild\n5\n"
    );
}

/// Text left over from a process that has gone would turn up in the next file that is read.
#[test]
fn looking_at_processes_as_they_end_spoils_no_later_read() {
    let script = r#"echo intact >file; exec 2>/dev/null
        for _ in {1..4}; do while :; do /bin/true; done & done
        for round in {1..600}; do
          : &
          case $((round % 2)) in
            0) find_marked 1 $! ;;
            1) read -r _ _ _ _ last </proc/loadavg && handles "$last" 15 ;;
          esac
          read -r word <file
          [[ $word == intact ]] || break
        done
        echo "$round $word"
        kill $(jobs -p)"#;
    assert_eq!(run(&["bash"], &format!("{}{script}", part!("processes"))), "600 intact\n");
}

/// Functions stand in for Slurm's version, and for the kernel's list of mounts.
#[test]
fn buckets_keep_out_of_a_tmp_that_slurm_empties_early() {
    for (version, root, scratch, expected) in [
        ("22.05.8", "/jobs/7/.7", "/tmp", "/var/tmp"),
        ("23.02.1", "/jobs/7/.7/_tmp", "/tmp", "/var/tmp"),
        ("24.11.5", "/jobs/7/.7/_tmp", "/tmp", "/tmp"),
        ("22.05.8", "/", "/tmp", "/tmp"),
        ("22.05.8", "/jobs/7/.7", "/local", "/local"),
    ] {
        let script = format!(
            "{}srun() {{ echo slurm {version}; }}; grep() {{ command grep \"$1\" \"$2\" <<<'9 1 8:1 {root} /tmp rw'; }}\n\
             SLURM_JOB_ID=7 run={scratch}/towline-7.x; lasting_scratch",
            part!("buckets")
        );
        assert_eq!(run(&["bash"], &script).trim(), expected, "{version} {root}");
    }
}

/// A signal's trap runs with the IFS of the `read` that it interrupts.
#[test]
fn hooks_are_asked_for_whole_from_the_middle_of_a_read() {
    let script = "mkdir -p jobs/0 && echo 1 9 preemption >jobs/0/hooks
        find_cause() { cause=preempted; }
        printf 'hooked\nhooked\n' >&3
        IFS='|' leave_workers";
    assert_eq!(head(script), ["hook preemption 2 after-term"]);
}

/// Each child signals its parent as it ends, while another child lives on.
#[test]
fn no_wait_hangs_on_a_child_that_ends_as_a_signal_comes() {
    let task = part!("enter").split("[ -z \"${TOW_CONTAINER:-}\" ]").next().unwrap();
    let task = format!("TOW_JOB=. TOW_PHASE=run TOW_WARNINGS=10\nexec 3>/dev/null\n{task}");
    let plain = format!("{}trap woken=1 10\n", part!("plain"));
    for (functions, wait) in [(task, "wait"), (plain, "await_child")] {
        let script = format!(
            "{functions}sleep 100 >/dev/null & other=$!
            for _ in {{1..100}}; do kill -10 $$ & {wait} $!; done 2>/dev/null
            kill $other; echo ended"
        );
        assert_eq!(run(&["bash"], &script), "ended\n", "{wait}");
    }
}
