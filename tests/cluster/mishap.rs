//! The faults that `chaos` inflicts, and the sandbox behind a proxy on which it does so.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::proxy::Proxy;
use crate::world::{Mounted, World, eventually, put};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    KillDaemon,
    Cut,
    Delay,
    /// sbatch has accepted the job, and its answer never arrives.
    CutAfterSbatch,
    RestartLogin,
    StopController,
    LoseNode,
    CommandsFail,
    CommandsHang,
    CommandsLie,
    FullDiskHere,
    FullDiskThere,
    /// The shared directory can be neither read nor written for a while.
    Unreadable,
    NoInodes,
    /// Every file that is older than the round is deleted, as on a scratch file system.
    Purge,
}

pub const FAULTS: [Fault; 15] = {
    use Fault::*;
    [
        KillDaemon,
        Cut,
        Delay,
        CutAfterSbatch,
        RestartLogin,
        StopController,
        LoseNode,
        CommandsFail,
        CommandsHang,
        CommandsLie,
        FullDiskHere,
        FullDiskThere,
        Unreadable,
        NoInodes,
        Purge,
    ]
};

const OUTAGE: Duration = Duration::from_secs(3);

/// Acts out the fault that `~/fault` names, for one call of each command.
const WRAPPER: &str = r#"name=${0##*/}
if [[ -e ~/fault && $* != *test-only* ]] && mkdir ~/spent/"$name" 2>/dev/null; then
  case $(<~/fault):$name in
    CommandsFail:sbatch) echo 'sbatch: error: Unable to contact slurm controller (connect failure)' >&2; exit 1 ;;
    CommandsFail:*) echo "$name: error: Protocol authentication error" >&2; exit 1 ;;
    CommandsHang:*) sleep 3 ;;
    CommandsLie:sbatch) $real "$@" >/dev/null; echo 'Socket timed out on send/recv operation' >&2; exit 1 ;;
    CommandsLie:*) exit 0 ;;
    CutAfterSbatch:sbatch)
      $real "$@" >/dev/null
      for ((pid = $$; pid > 1; pid = $(cut -d' ' -f4 /proc/$pid/stat))); do
        [[ $(</proc/$pid/comm) != sshd* ]] || break
      done
      kill -KILL "$pid" 0 ;;
    *) rmdir ~/spent/"$name" ;;
  esac
fi
exec $real "$@""#;

/// A directory that gives an error for every use, until this is dropped. Permissions would not
/// stop root, so a link that leads to itself takes its place.
pub struct Hidden(PathBuf);

impl Hidden {
    pub fn new(dir: &Path) -> Self {
        let hidden = Self(dir.into());
        std::os::unix::fs::symlink(dir.file_name().unwrap(), hidden.stand_in()).unwrap();
        hidden.swap();
        hidden
    }

    fn stand_in(&self) -> PathBuf {
        self.0.with_file_name(format!(".hidden-{}", self.0.file_name().unwrap().display()))
    }

    fn swap(&self) {
        renameat2(AT_FDCWD, &self.0, AT_FDCWD, &self.stand_in(), RenameFlags::RENAME_EXCHANGE)
            .unwrap();
    }
}

impl Drop for Hidden {
    fn drop(&mut self) {
        self.swap();
        fs::remove_file(self.stand_in()).unwrap();
    }
}

/// Fills a new directory with empty files until no more can be made.
pub fn use_up_inodes(dir: &Path) {
    let _ = fs::create_dir(dir);
    (0..).find(|n| fs::File::create(dir.join(n.to_string())).is_err());
}

pub struct Bench {
    /// Small file systems for each side's state, where we may mount them.
    disks: Vec<Mounted>,
    /// Whether a fault that mends itself has yet to.
    is_out: Arc<AtomicBool>,
    pub w: World,
    pub site: World,
    pub proxy: Arc<Proxy>,
}

fn children(pid: i32) -> Vec<i32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String = threads
        .map(|thread| fs::read_to_string(thread.path().join("children")).unwrap_or_default())
        .collect();
    lists.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

fn descendants(pid: i32) -> Vec<i32> {
    children(pid).into_iter().flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}

fn signal(pids: impl IntoIterator<Item = i32>, signal: Signal) {
    pids.into_iter().for_each(|pid| _ = kill(Pid::from_raw(pid), signal));
}

fn pid_in(file: &Path) -> i32 {
    fs::read_to_string(file).unwrap().trim().parse().unwrap()
}

impl Bench {
    pub fn new() -> Self {
        let site = World::sandbox_with(&[(
            "TOW_TEST_SLURM_CONF",
            "MessageTimeout=2\nSchedulerParameters=sched_interval=1,batch_sched_delay=0",
        )]);
        let config = fs::read_to_string(site.local("ssh_config")).unwrap();
        let port = config.lines().find_map(|line| line.trim().strip_prefix("Port ")).unwrap();
        let (proxy, own) = Proxy::to(port.parse().unwrap());
        let w = World::bare();
        let entry = config.replace(
            "Host local",
            &format!("Host far\nPort {own}\nHostKeyAlias [127.0.0.1]:{port}"),
        );
        put(&w.home.join(".slurm/config"), entry);
        ["sbatch", "squeue", "scancel", "srun"]
            .iter()
            .for_each(|program| site.wrap(program, WRAPPER));
        let disks = [w.home.join(".towline/state"), site.local("home/.towline")];
        let disks = disks.iter().filter_map(|path| {
            w.mount(&["-t", "tmpfs", "-o", "size=64m,nr_inodes=40000,mode=700", "test"], path)
        });
        Self { disks: disks.collect(), is_out: Arc::default(), w, site, proxy }
    }

    pub fn can_inflict(&self, fault: Fault) -> bool {
        self.disks.len() == 2
            || !matches!(fault, Fault::FullDiskHere | Fault::FullDiskThere | Fault::NoInodes)
    }

    /// The sandbox's own processes whose command line has these words.
    fn processes(&self, words: &str) -> Vec<i32> {
        let mut all = children(pid_in(&self.site.local("supervisor.lock")));
        all.retain(|pid| {
            fs::read(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|line| String::from_utf8_lossy(&line).contains(words))
        });
        all
    }

    /// Sets the fault to strike after so many steps. Faults of commands strike at the next call.
    pub fn arm(self: &Arc<Self>, fault: Fault, steps: usize) {
        let (this, daemon) =
            (self.clone(), self.w.json("api info")["pid"].as_i64().unwrap() as i32);
        fs::create_dir_all(self.site.local("home/spent")).unwrap();
        self.proxy.after(steps, move || this.strike(fault, daemon));
    }

    fn strike(self: Arc<Self>, fault: Fault, daemon: i32) {
        let later = |mend: Box<dyn FnOnce() + Send>| {
            let is_out = self.is_out.clone();
            std::thread::spawn(move || {
                std::thread::sleep(OUTAGE);
                mend();
                is_out.store(false, SeqCst);
            });
        };
        self.is_out.store(true, SeqCst);
        let mends_itself = matches!(
            fault,
            Fault::RestartLogin
                | Fault::StopController
                | Fault::FullDiskHere
                | Fault::FullDiskThere
                | Fault::Unreadable
                | Fault::NoInodes
        );
        match fault {
            Fault::KillDaemon => signal([daemon], Signal::SIGKILL),
            Fault::Cut => self.proxy.cut(),
            Fault::Delay => std::thread::sleep(OUTAGE),
            Fault::RestartLogin => {
                self.proxy.refusing.store(true, SeqCst);
                signal(
                    self.processes("[listener]").into_iter().flat_map(descendants),
                    Signal::SIGKILL,
                );
                self.proxy.cut();
                let proxy = self.proxy.clone();
                later(Box::new(move || proxy.refusing.store(false, SeqCst)));
            }
            Fault::StopController => {
                let controller = self.processes("slurmctld");
                signal(controller.clone(), Signal::SIGSTOP);
                later(Box::new(move || signal(controller, Signal::SIGCONT)));
            }
            Fault::LoseNode => {
                drop(self.site.ssh("scontrol update node=node1 state=down reason=lost"))
            }
            Fault::FullDiskHere | Fault::FullDiskThere => {
                let filler =
                    self.disks[usize::from(fault == Fault::FullDiskThere)].0.join("filler");
                let _ = fs::write(&filler, vec![0; 64 << 20]);
                later(Box::new(move || drop(fs::remove_file(filler))));
            }
            Fault::Unreadable => {
                let dirs = ["allocations", "jobs", "snapshots"]
                    .map(|name| self.site.local("home/.towline").join(name));
                let hidden = dirs.map(|dir| Hidden::new(&dir));
                later(Box::new(move || drop(hidden)));
            }
            Fault::NoInodes => {
                let filler = self.disks[1].0.join("filler");
                use_up_inodes(&filler);
                later(Box::new(move || drop(fs::remove_dir_all(filler))));
            }
            Fault::Purge => drop(self.site.ssh("find ~/.towline -type f ! -newer ~/round -delete")),
            Fault::CutAfterSbatch
            | Fault::CommandsFail
            | Fault::CommandsHang
            | Fault::CommandsLie => put(&self.site.local("home/fault"), format!("{fault:?}")),
        }
        if !mends_itself {
            self.is_out.store(false, SeqCst);
        }
    }

    /// Waits until all is well again. Returns whether the fault did strike.
    pub fn mend(&self, fault: Fault) -> bool {
        let mut struck = !self.proxy.disarm();
        if fs::remove_file(self.site.local("home/fault")).is_ok() {
            struck = fs::read_dir(self.site.local("home/spent")).unwrap().count() > 0;
        }
        // A wrapper may be leaving its mark this very moment.
        eventually(|| fs::remove_dir_all(self.site.local("home/spent")).is_ok());
        eventually(|| !self.is_out.load(SeqCst));
        eventually(|| self.site.ssh("sinfo").code == 0);
        if struck && fault == Fault::LoseNode {
            eventually(|| {
                self.site.ssh("scontrol update node=node1 state=resume; sinfo -hn node1 -o %t | grep -vq down").code == 0
            });
        }
        struck
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let slurm = self.site.ssh("squeue -o '%i %j %T %S %r'; sinfo -N").stdout;
            let ours =
                ["status", "jobs queue -v --skip-finished"].map(|line| self.w.tow(line, &[]));
            println!("{slurm}{}{}{}", ours[0].stdout, ours[0].stderr, ours[1].stdout);
        }
        self.w.tow("api stop", &[]);
    }
}
