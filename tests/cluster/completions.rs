//! Tab, in the real shells.

use crate::terminal::Terminal;
use crate::world::{TOW, World};

#[test]
fn shells_complete_commands_flags_names_and_files() {
    let w = World::sandbox();
    w.ok("launch -y -c devbox");
    w.write("training.yaml", "");
    let bin = std::path::Path::new(TOW).parent().unwrap().display();
    let path = format!("PATH={bin}:/usr/bin:/bin");
    for (shell, load) in [
        (["bash", "--norc"], "source <(tow completions bash)"),
        (["zsh", "-f"], "autoload compinit; compinit -u; source <(tow completions zsh)"),
    ] {
        let mut terminal = Terminal::start(&w, &[&["env", &path][..], &shell].concat());
        terminal.types(&format!("{load}; echo ready$((1+1))\r")).shows("ready2");
        terminal.types("tow stat\tdev\t--verb\t\r").shows("WORKDIR").shows("devbox");
        terminal.types("tow ex\tde\techo ran-$((1+1))\r").shows("ran-2").shows("SUCCEEDED");
        terminal.types("tow launch tra\t\r").shows("training.yaml holds no task");
        assert_eq!(terminal.types("exit 0\r").ends(), 0);
    }
    w.ok("jobs launch -y -d -n grid --num-jobs 3 --config slurm.sbatch_options.hold=true true");
    let offers = [
        ("down de", "devbox"),
        ("check l", "local"),
        ("launch --infra slurm/local/", "slurm/local/gpu"),
        ("jobs launch --gpus ", "H100\ton local"),
        ("logs devbox 2", "2\tSUCCEEDED sky-cmd"),
        ("profile devbox --job 2", "2\tSUCCEEDED sky-cmd"),
        ("jobs launch --depends-on 1-", "1-3\tgrid"),
        ("jobs cancel 1-", "1-3\tgrid"),
        ("jobs logs 2", "2\tgrid"),
    ];
    let asks = offers.map(|(line, _)| format!("complete -C 'tow {line}'")).join("; ");
    let fish = format!("tow completions fish | source; {asks}");
    let ran = crate::world::finish(w.command("env").args([&path, "fish", "-c", &fish]), "");
    assert_eq!(Vec::from_iter(ran.stdout.lines()), offers.map(|(_, offered)| offered));
}
