//! Every period and limit that the daemon works by.

use std::time::{Duration, Instant};

const fn seconds(n: u64) -> Duration {
    Duration::from_secs(n)
}

/// To reach a login node and exchange keys, unless its entry sets ConnectTimeout.
pub const CONNECT: Duration = seconds(10);
/// For a `Match exec` command of the sites file.
pub const MATCH_EXEC: Duration = seconds(10);
/// For a server to judge one login attempt. A push to a phone counts as one.
pub const LOGIN_STEP: Duration = seconds(90);
pub const KEEPALIVE: Duration = seconds(5);
pub const KEEPALIVES_MISSED: usize = 3;
/// For one script on a login node. SUNK's controller may itself take 100 s.
pub const CALL: Duration = seconds(120);
/// The longest `tow profile`. Each process's trace is read whole.
pub const LONGEST_PROFILE: Duration = seconds(300);
/// For a look at a site that can be done without.
pub const SURVEY: Duration = seconds(30);
/// For an upload, a clone or a copy from a bucket.
pub const TRANSFER: Duration = seconds(24 * 3600);
/// How long a launch's reading of the profile is good for its submission.
pub const FRESH_PROFILE: Duration = Duration::from_secs(20);
/// How long a site's software and configuration are taken to stay the same.
pub const SITE_SETUP_CACHE: Duration = seconds(300);
/// How long a site that has not even greeted us is waited for, once another has answered.
pub const SILENT_SITE_GRACE: Duration = seconds(2);
/// How long a preferred site is waited for, once another could start the task now.
pub const SLOW_SITE_GRACE: Duration = seconds(1);

/// For the first step of a job to start, which waits for the site's prolog.
pub const PROLOG: Duration = seconds(600);
/// A wait shorter than this is not worth a message.
pub const NOTICEABLE: Duration = seconds(2);
/// How long a job that has just started is given to end, so that its log is read only once.
pub const QUICK_JOB: Duration = Duration::from_millis(15);
/// A link that stops answering is how a suspension shows.
pub const LINK_HEARTBEAT: Duration = seconds(5);
/// How long the other sites are waited for, once the first could start the task now.
pub const OTHER_SITE_GRACE: Duration = Duration::from_millis(150);
/// The same for a managed job, which can only ever fall back on the sites that have answered by then.
pub const FALLBACK_SITE_GRACE: Duration = seconds(3);
/// News of managed jobs that is younger than this will do for a listing.
pub const JOBS_FRESH: Duration = seconds(4);
/// How long a listing waits for newer news than that, while jobs are starting.
pub const STARTING_JOBS: Duration = Duration::from_millis(500);
/// The seconds in the queue after which `--notify` tells of a start.
pub const LONG_WAIT: i64 = 300;
/// The seconds that a batch script is given to tell of that itself.
pub const SCRIPTS_NOTICE: i64 = 20;
/// The pause between two looks at the work that notices wait for.
pub const NOTICES: Duration = seconds(2);
/// The pause between two readings of `tow top`.
pub const TOP: Duration = seconds(5);
/// The seconds after which it gives a reading's age.
pub const OLD_READING: i64 = 30;
/// The seconds that a job must have run for its end to say what it has used.
pub const MEASURED_JOB: i64 = 5;
/// How long a site that takes no more jobs is left alone, unless one of ours ends.
pub const FULL_SITE: Duration = seconds(60);
/// How long a directory that has vanished is waited for. A file system that is not mounted looks
/// the same as a purge.
pub const VANISHED: Duration = seconds(120);
/// How long a job that cannot start is left where it is.
pub const STUCK: Duration = seconds(10);
/// A pool's members may go to another site once none of their workers has been ready for so long.
pub const UNSERVED: Duration = seconds(20);
/// How often Slurm is asked about a pool's workers while all of them show that they run.
pub const STEADY_WORKERS: Duration = seconds(60);
/// The pause between two looks at a pool's journals, while somebody waits for its members.
pub const JOURNAL_POLL: Duration = Duration::from_millis(250);
/// For how many seconds a job counts as just submitted. One that can never start is then taken
/// out of the queue, even if it has nowhere else to go.
pub const NEWLY_QUEUED: i64 = 120;
/// Slurm may end a job for good if it starts again within two seconds of being stopped.
pub const REVOKED: Duration = Duration::from_millis(2100);
/// What a node still runs of a job that it failed to start takes a moment to end.
pub const FAILED_LAUNCH: Duration = seconds(4);
/// How often a job that a node failed to start is let go again. Each try may drain a node.
pub const RELEASES: u32 = 2;
/// For how long only the computer that has claimed a retry may submit it.
pub const RETRY_CLAIM_MINUTES: u32 = 10;
/// For how many seconds `status` mentions an allocation that released itself.
pub const RECENT: i64 = 24 * 3600;
/// How long a log is followed for a page that has stopped asking for it.
pub const UNREAD_LOG: Duration = seconds(30);
/// How long a relay is kept for the next stream.
pub const IDLE_RELAY: Duration = seconds(60);
/// How long a job's node, once found, serves for new connections to a forwarded port.
pub const FORWARD_ROUTE: Duration = seconds(30);
/// How long a node may remember that a shared file was missing: twice NFS's default.
pub const FILE_CACHE: Duration = Duration::from_secs(120);
/// How often Slurm is asked whether a job that only a forward follows has ended.
pub const FORWARD_CHECK: Duration = seconds(60);
/// How often the runner hears that a session is open. The shortest autostop is a minute.
pub const IN_USE: Duration = seconds(15);
/// How long a command waits for an allocation that is out of reach.
pub const PATIENCE: Duration = seconds(20);
/// How long a listing waits for fresh news before it shows what is stored.
pub const LISTING: Duration = seconds(3);
/// How long `launch -d` waits to learn whether the nodes come at once.
pub const DETACHED_START: Duration = seconds(10);
/// For a cancelled job to end: the runner's 10 s of grace, and Slurm's cleaning up.
pub const CANCEL: Duration = seconds(45);
/// For Slurm to let go of the nodes. Epilogs can be slow.
pub const RELEASE: Duration = seconds(180);
/// How long that may take without a word.
pub const QUIET_RELEASE: Duration = seconds(8);

/// The longest pause between two looks at an entry of a race. Its script waits a minute for the verdict.
pub const RACE_POLL: Duration = seconds(5);
/// How often a race looks whether it is still wanted.
pub const RACE_OWNER_POLL: Duration = Duration::from_millis(500);
pub const DAEMON_START: Duration = seconds(20);
/// How often the daemon checks that its socket is still there.
pub const DAEMON_SELF_CHECK: Duration = seconds(5);
pub const SANDBOX_START: Duration = seconds(60);

/// A link or relay that hears nothing for this long ends itself: a step outlives its connection. A test may
/// shorten it in a debug build.
pub fn link_silence() -> Duration {
    let shortened = std::env::var("TOW_TEST_SILENCE").ok().filter(|_| cfg!(debug_assertions));
    seconds(shortened.and_then(|own| own.parse().ok()).unwrap_or(120))
}

/// The pause before asking Slurm again, when nothing has changed for `unchanged`.
pub fn slurm_poll(unchanged: Duration) -> Duration {
    (unchanged / 5).clamp(Duration::from_millis(100), seconds(20))
}

/// The pause before looking for more log, which costs Slurm nothing. A job's end cuts it short.
pub fn log_poll(unchanged: Duration) -> Duration {
    (unchanged / 10).clamp(Duration::from_millis(25), Duration::from_millis(500))
}

/// The pause between two looks at local files, when one takes `cost`.
pub fn watch_poll(cost: Duration) -> Duration {
    (cost * 10).max(Duration::from_millis(300))
}

/// Likewise for files on the cluster, whose file system others share.
pub fn gather_poll(cost: Duration) -> Duration {
    (cost * 5).clamp(seconds(2), seconds(60))
}

/// The same for a site's managed jobs, which nobody may be waiting for.
pub fn jobs_poll(unchanged: Duration, watched: bool) -> Duration {
    if watched {
        slurm_poll(unchanged).min(seconds(5))
    } else {
        (unchanged / 3).clamp(seconds(1), seconds(60))
    }
}

/// The least pause between two polls, when one takes `cost`.
pub fn jobs_rest(cost: Duration) -> Duration {
    (cost * 2).clamp(Duration::from_millis(200), seconds(2))
}

/// The pause before another round of `--retry-until-up`.
pub fn retry_pause(trying: Duration) -> Duration {
    (trying / 2).clamp(seconds(2), seconds(60))
}

/// The seconds before a notice is tried again.
pub fn notice_retry(failures: u32) -> i64 {
    (2 << failures.min(9)).min(600)
}

/// Whether a number from a cluster can be epoch seconds, and so is safe to reckon with.
pub fn is_time(at: i64) -> bool {
    (0..=jiff::Timestamp::MAX.as_second()).contains(&at)
}

pub fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// A reading of both clocks, which pure transitions are given.
#[derive(Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    pub epoch: i64,
}

impl Now {
    pub fn read() -> Self {
        Self { instant: Instant::now(), epoch: now() }
    }
}
