//! What a sweep leaves: its results in one table, its parameters beside its files, and how many files.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::managed::column;
use crate::world::{HELD, World, put};

const TRAIN: &str = r#"
workdir: code
run: |
  case $LR in
    0.1) echo '{"val": {"loss": 10}, "LR": -1, "=k": "=1+1", "api_token": "'$API_TOKEN'"}' >m ;;
    0.2) mkdir run-1; printf 'val.loss,\033[2J\r\n99,\r\n9,\033[2J\r\n' >run-1/m; ln -s run-1/m m ;;
    0.3) printf '{"val": {"loss": 1}}\n{"val": {"loss": NaN}}\n' >m; echo own >tow-job.json ;;
    0.4) exit 1 ;;
  esac
"#;

#[test]
fn a_sweep_is_counted_compared_and_gathered() {
    let w = World::sandbox();
    w.write("code/sub/data", "");
    w.write("train.yaml", TRAIN);
    w.write("secret.env", "API_TOKEN=hunter2");
    let sweep =
        "jobs launch -y -n grid train.yaml --env-files secret.env --sweep LR=0.1,0.2,0.3,0.4";
    assert!(!w.tow(sweep, &[]).exits(100).stderr.contains("--workers"));
    let workdirs = Vec::from_iter(column(&w, "grid", "workdir").into_iter().map(PathBuf::from));

    // Job 4 wrote nothing. Its state and Slurm's log are outside its directory, and so short a job may have no record of its use.
    let each = w.ssh("find ~/.towline/jobs/1-*/4 ! -name 'usage-*'").lines().len() + 3;
    let many = "jobs launch train.yaml --num-jobs 5000";
    w.ok(&format!("{many} --dryrun")).says(&format!("about {},000 files", each * 5));
    let asked = w.tow(many, &[]).exits(1).stderr;
    assert!(asked.find("--workers").unwrap() < asked.find("Launch 5000 jobs?").unwrap());

    compare(&w);
    gather(&w, &workdirs);
    odd_files_keep_their_rows(&w, &workdirs[3]);
}

fn compare(w: &World) {
    let table = w.ok("jobs results grid m --sort val.loss");
    insta::assert_snapshot!(table.stderr + &table.stdout, @r"
    notice: m gives no values for 1 of 4 jobs
      job 4: there is no such file
    ID  LR   API_TOKEN  STATUS     val.loss  values.LR  =k    api_token  \u{1b}[2J
    2   0.2  ********   SUCCEEDED  9         -          -     -          \u{1b}[2J
    1   0.1  ********   SUCCEEDED  10        -1         =1+1  ********   -
    3   0.3  ********   SUCCEEDED  NaN       -          -     -          -
    4   0.4  ********   FAILED     -         -          -     -          -
    ");
    insta::assert_snapshot!(w.ok("jobs results 1-4 m --sort -val.loss -o csv").stdout, @r#"
    "ID","LR","API_TOKEN","STATUS","val.loss","values.LR","'=k","api_token","\u{1b}[2J"
    1,0.1,"********","SUCCEEDED",10,-1,"'=1+1","********",""
    2,0.2,"********","SUCCEEDED",9,"","","","\u{1b}[2J"
    3,0.3,"********","SUCCEEDED",NaN,"","","",""
    4,0.4,"********","FAILED","","","","",""
    "#);
    let row = json!([{
        "job_id": 3,
        "job_name": "grid",
        "status": "SUCCEEDED",
        "parameters": {"LR": "0.3", "API_TOKEN": "********"},
        "values": {"val.loss": "NaN"},
        "error": null,
    }]);
    assert_eq!(w.json("jobs results 3 m"), row);
    assert_eq!(
        w.v1("jobs/results", json!({"jobs": [3], "file": "m"})).pop().unwrap()["result"],
        row
    );
    w.tow("jobs results 3 m --sort loss", &[]).exits(2).says("ID, LR, API_TOKEN, STATUS, val.loss");
    w.tow("jobs results 3 ../m", &[]).exits(2).says("not a path in a job's workdir");
    w.tow("jobs results 99 m", &[]).exits(102);
    w.ok(&format!("jobs launch -y -d {HELD} true"));
    w.ok("jobs results 5 m").says("PENDING").says("job 5: the job has not started");
}

fn gather(w: &World, workdirs: &[PathBuf]) {
    let path = |job: u32| w.project(&format!("got/{job}/tow-job.json"));
    let text = |job| fs::read_to_string(path(job)).unwrap();
    let about = |job| serde_json::from_str::<Value>(&text(job)).unwrap();
    w.ok("jobs gather grid got");
    let parameters = json!({"LR": "0.4", "API_TOKEN": "********"});
    assert_eq!(
        about(4),
        json!({"job_id": 4, "job_name": "grid", "status": "FAILED", "parameters": parameters})
    );
    let inode = fs::metadata(path(4)).unwrap().ino();
    assert_eq!(w.ok("jobs gather grid got").stderr, "Fetched 0 files (0 B) into got.\n");
    assert_eq!(fs::metadata(path(4)).unwrap().ino(), inode);

    put(&path(1), "edited\n");
    put(&workdirs[1].join("tow-job.json"), "late\n");
    w.ok("jobs retry -y 4 --env LR=0.5 --secret API_TOKEN=hunter2");
    w.ok("jobs wait 4");
    w.ok("jobs gather grid got");
    assert_eq!([1, 2, 3].map(text), ["edited\n", "late\n", "own\n"]);
    assert_eq!([&about(4)["status"], &about(4)["parameters"]["LR"]], ["SUCCEEDED", "0.5"]);
    w.ok("jobs gather 4 sub one");
    assert_eq!(fs::read_to_string(w.project("one/tow-job.json")).unwrap(), text(4));
}

fn odd_files_keep_their_rows(w: &World, workdir: &std::path::Path) {
    put(&w.local("home/other.json"), "{}");
    let make = "mkfifo fifo; mkdir dir; ln -s ~/other.json out; ln -s /dev/zero zero; ln -s loop/x loop; \
        truncate -s 2M large; echo '{' >cut; echo 1 >\"it's a \\\\n*\"";
    w.ssh(&format!("cd {} && {{ {make}; }}", workdir.display())).exits(0);
    for (file, why) in [
        ("fifo", "it is not a plain file"),
        ("fifo/m", "there is no such file"),
        ("dir", "it is a directory"),
        ("out", "a link leads out of the workdir"),
        ("zero", "it is not a plain file"),
        ("loop", "it cannot be read: Too many levels of symbolic links"),
        ("large", "it is larger than the limit of 1 MiB"),
        ("cut", "line 2 is not valid JSON"),
    ] {
        let rows = w.json(&format!("jobs results 3-4 {file}"));
        assert_eq!(
            [&rows[0]["error"], &rows[1]["error"]],
            ["there is no such file", why],
            "{file}"
        );
    }
    w.run("jobs results 4 -o csv", "it's a \\n*").says("\"SUCCEEDED\",1\n");
}
