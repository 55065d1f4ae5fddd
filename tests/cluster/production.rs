//! A sandbox that is set up as a production site: real slurmdbd on a private MariaDB with enforced
//! limits, and where this user may have them, cgroups that track and confine jobs.

use std::fs::File;
use std::io::Write;
use std::net::TcpStream;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use crate::world::{World, chmod, eventually, finish, free_port, put};

const ACCOUNTS: &str = "add qos scavenger GraceTime=15 PreemptMode=requeue
add qos short MaxWall=30
add qos capped MaxTRESPerUser=gres/gpu=4
add qos few MaxSubmitJobs=3
add qos gpuonly MinTRES=gres/gpu=1
modify qos debug set MaxWall=10
modify qos normal set Preempt=scavenger Priority=10
add account vision
add account speech
add user $USER Account=vision DefaultAccount=vision QOS=normal,scavenger,short,capped,few,gpuonly DefaultQOS=normal
add user $USER Account=speech QOS=normal,few DefaultQOS=normal";

/// Ends with the test.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// munged, MariaDB and slurmdbd, which several clusters can share.
pub struct Database {
    _servers: Vec<Server>,
    dir: tempfile::TempDir,
    port: u16,
    user: String,
}

impl Database {
    pub fn start() -> Self {
        let dir = tempfile::tempdir_in("/tmp").unwrap();
        let at = dir.path().display().to_string();
        let port = free_port();
        let user = finish(Command::new("id").arg("-un"), "").stdout.trim().to_string();
        let common = format!("AuthInfo=socket={at}/munge.sock\nSlurmUser={user}\n");
        let files = [
            ("munge.key", at.repeat(4)),
            (
                "slurmdbd.conf",
                format!(
                    "{common}DbdHost=localhost\nDbdPort={port}\nCommunicationParameters=NoInAddrAny\nPidFile={at}/dbd.pid\n\
                     StorageType=accounting_storage/mysql\nStorageHost=localhost\nStorageUser=root\n"
                ),
            ),
            (
                "slurm.conf",
                format!(
                    "{common}ClusterName=none\nSlurmctldHost=localhost\nAccountingStorageType=accounting_storage/slurmdbd\n\
                     AccountingStorageHost=127.0.0.1\nAccountingStoragePort={port}\nAccountingStoragePass={at}/munge.sock\n"
                ),
            ),
        ];
        for (name, text) in files {
            put(&dir.path().join(name), text);
            chmod(&dir.path().join(name), 0o600);
        }
        let mut this = Self { _servers: Vec::new(), dir, port, user };
        this.serve(&format!(
            "munged --foreground --force --benchmark --key-file={at}/munge.key --socket={at}/munge.sock --pid-file={at}/munged.pid --seed-file={at}/seed"
        ));
        let options = format!(
            "--no-defaults --user={} --datadir={at}/data --tmpdir={at} --innodb-flush-log-at-trx-commit=0 --innodb-log-file-size=8M --innodb-file-per-table=0",
            this.user
        );
        // Limits are inherited through a stored procedure, which needs the system's tables.
        finish(
            &mut this.command(&format!("mariadb-install-db {options} --skip-test-db --force")),
            "",
        )
        .exits(0);
        // It has no port, only a socket in a private directory.
        this.serve(&format!(
            "mariadbd {options} --socket={at}/db.sock --skip-networking --skip-grant-tables"
        ));
        eventually(|| {
            ["db.sock", "munge.sock"].iter().all(|name| this.dir.path().join(name).exists())
        });
        // It listens on the address of the host's name, which must be loopback's.
        this.serve("env LD_PRELOAD=libnss_wrapper.so NSS_WRAPPER_HOSTNAME=localhost slurmdbd -D");
        eventually(|| TcpStream::connect(("127.0.0.1", port)).is_ok());
        this.admin("add qos debug");
        this
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command.env("SLURM_CONF", self.dir.path().join("slurm.conf"));
        command.env("MYSQL_UNIX_PORT", self.dir.path().join("db.sock"));
        command
    }

    fn serve(&mut self, line: &str) {
        let log =
            File::options().create(true).append(true).open(self.dir.path().join("log")).unwrap();
        let child =
            self.command(line).stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn();
        self._servers.push(Server(child.expect("scripts/test installs slurmdbd and MariaDB")));
    }

    /// Runs each line with sacctmgr.
    #[track_caller]
    pub fn admin(&self, lines: &str) {
        for line in lines.replace("$USER", &self.user).lines() {
            finish(&mut self.command(&format!("sacctmgr -i {line}")), "").exits(0);
        }
    }

    /// What makes a sandbox one of this database's clusters.
    pub fn cluster_conf(&self, name: &str) -> String {
        self.admin(&format!("add cluster {name}"));
        let (at, port) = (self.dir.path().display(), self.port);
        format!(
            "ClusterName={name}\nAuthInfo=socket={at}/munge.sock,cred_expire=30\nAccountingStorageType=accounting_storage/slurmdbd\n\
             AccountingStorageHost=127.0.0.1\nAccountingStoragePort={port}\nAccountingStoragePass={at}/munge.sock\n"
        )
    }
}

/// Two nodes of 8 GPUs and 12 cores with two threads each, in the partitions `gpu` (the default),
/// `speech` (for that account) and `debug` (10 minutes by its QOS).
pub struct Production {
    world: World,
    pub database: Database,
    /// Device files that only a step's own cgroup lets it open. `None` without cgroups.
    pub gpus: Option<PathBuf>,
}

impl Deref for Production {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Production {
    pub fn start(more_conf: &str) -> Self {
        let database = Database::start();
        // Sandboxes that run at once share the tree of cgroups, in which a job goes by its id.
        let mut conf = database.cluster_conf("local")
            + &format!(
                "AccountingStorageEnforce=associations,limits,qos\nAccountingStorageTRES=gres/gpu\nPreemptType=preempt/qos\n\
                 PreemptMode=REQUEUE\nPriorityType=priority/multifactor\nPriorityWeightQOS=1000\nSelectTypeParameters=CR_Core_Memory\n\
                 FirstJobId={}000\nPartitionName=speech Nodes=node1,node2 AllowAccounts=speech\n\
                 PartitionName=debug Nodes=node1,node2 QOS=debug\n{more_conf}\n",
                database.port
            );
        let gpus = simulated_devices(&database);
        let devices = gpus.as_ref().map(|dir| dir.display().to_string()).unwrap_or_default();
        let mut cgroups = "";
        if gpus.is_some() {
            conf += "ProctrackType=proctrack/cgroup\nTaskPlugin=task/cgroup\n";
            cgroups = "CgroupPlugin=cgroup/v1\nConstrainDevices=yes\nConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n";
        }
        let pyxis = std::env::var("TOW_TEST_PYXIS").unwrap_or_default();
        let world = World::sandbox_with(&[
            ("TOW_TEST_SLURM_CONF", &conf),
            ("TOW_TEST_NODE", "Sockets=2 CoresPerSocket=6 ThreadsPerCore=2 CPUs=24"),
            ("TOW_TEST_CGROUP_CONF", cgroups),
            ("TOW_TEST_GPUS", &devices),
            ("TOW_TEST_PYXIS", &pyxis),
        ]);
        // A QOS can name GPUs only once the controller has told the database of them.
        database.admin(ACCOUNTS);
        let this = Self { world, database, gpus };
        eventually(|| this.ssh("sbatch --test-only -A speech -q few --wrap true").code == 0);
        this
    }

    /// Changes the accounts, and waits until the controller shows `sign`.
    pub fn admin(&self, line: &str, sign: &str) {
        self.database.admin(line);
        eventually(|| self.ssh("scontrol -o show assoc_mgr").stdout.contains(sign));
    }
}

/// Confinement goes by device number, and major 60 has no driver.
fn simulated_devices(database: &Database) -> Option<PathBuf> {
    let dir = database.dir.path().join("gpus");
    let script = format!(
        "for name in freezer devices memory cpuset; do test -w /sys/fs/cgroup/$name/tasks || exit; done
         mkdir {0} && for n in 0 1 2 3 4 5 6 7; do mknod -m 666 {0}/gpu$n c 60 $n || exit; done",
        dir.display()
    );
    let usable = finish(&mut Command::new("sh"), &script).code == 0;
    if !usable {
        let _ = writeln!(
            std::io::stderr(),
            "skipping cgroup tracking and confinement: they need root and cgroup v1"
        );
    }
    usable.then_some(dir)
}
