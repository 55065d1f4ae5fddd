//! Joins one SSH channel to a stream.

use std::sync::Arc;

use russh::server::{ChannelOpenHandle, Handle, Msg};
use russh::{Channel, ChannelMsg, ChannelOpenFailure, ChannelWriteHalf};
use tokio::sync::mpsc::Receiver;

use super::reverse::Reverse;
use crate::base::shell;
use crate::script::{Program, Session, Terminal};
use crate::site::relay::{Backlog, Input, Piece, Stream};
use crate::work::allocation::Allocation;
use crate::work::inside::Ticket;

const STDERR: u32 = 1;
/// What ssh itself exits with when a connection fails.
const LOST: u32 = 255;

/// Where a connection's sessions run.
pub enum Target {
    Node(Node),
    Ticket(Box<Ticket>),
}

#[derive(Clone)]
pub struct Node {
    pub allocation: Arc<Allocation>,
    pub index: u32,
    pub reverse: Arc<Reverse>,
}

pub async fn session(mut channel: Channel<Msg>, target: Target, client: Handle, backlog: Backlog) {
    let mut wants_agent = false;
    let (mut terminal, mut environment, mut early) = (None, String::new(), Vec::new());
    let program = loop {
        match channel.wait().await {
            Some(ChannelMsg::RequestPty { term, col_width, row_height, .. }) => {
                terminal = Some(Terminal { name: term, columns: col_width, rows: row_height });
            }
            // A locale that the node lacks would only bring warnings.
            Some(ChannelMsg::SetEnv { variable_name: name, variable_value: value, .. })
                if shell::is_identifier(&name) && name != "LANG" && !name.starts_with("LC_") =>
            {
                environment += &shell::export(&name, &value);
            }
            Some(ChannelMsg::AgentForward { .. }) => wants_agent = true,
            Some(ChannelMsg::RequestShell { .. }) => break Program::Shell,
            Some(ChannelMsg::Exec { command, .. }) => {
                break Program::Command(String::from_utf8_lossy(&command).into());
            }
            Some(ChannelMsg::RequestSubsystem { name, .. }) if name == "sftp" => {
                break Program::Sftp;
            }
            Some(ChannelMsg::Data { data }) => early.push(Input::Data(data)),
            Some(ChannelMsg::Eof) => early.push(Input::Eof),
            Some(ChannelMsg::Close) | None => return,
            Some(_) => {}
        }
    };
    let has_terminal = terminal.is_some();
    let (stream, _in_use) = match target {
        Target::Ticket(ticket) => (ticket.open(terminal), None),
        Target::Node(Node { allocation, index, reverse }) => {
            if wants_agent {
                environment.extend(reverse.forward_agent(client).await);
            }
            for notice in reverse.take_notices() {
                environment += &format!("printf 'tow: %s\\n' {} >&2\n", shell::quote(&notice));
            }
            let session = Session { program, terminal, environment };
            (allocation.open_session(index, session), Some(allocation.in_use()))
        }
    };
    early.into_iter().for_each(|input| drop(stream.input.send(input)));
    join(channel, stream, backlog, Kind::Session { has_terminal }).await;
}

pub async fn port(
    channel: Channel<Msg>,
    reply: ChannelOpenHandle,
    mut stream: Stream,
    backlog: Backlog,
) {
    if !stream.opened().await {
        return reply.reject(ChannelOpenFailure::ConnectFailed).await;
    }
    reply.accept().await;
    connection(channel, stream, backlog).await;
}

pub async fn connection(channel: Channel<Msg>, stream: Stream, backlog: Backlog) {
    join(channel, stream, backlog, Kind::Port).await;
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Session { has_terminal: bool },
    Port,
}

async fn join(
    channel: Channel<Msg>,
    Stream { input, output }: Stream,
    backlog: Backlog,
    kind: Kind,
) {
    let (mut reader, writer) = channel.split();
    let (ended, input_ended) = tokio::sync::oneshot::channel::<()>();
    let mut ended = Some(ended);
    // Never waits, since a channel that is not read stalls its whole connection.
    let from_client = async {
        while let Some(message) = reader.wait().await {
            let _ = input.send(match message {
                ChannelMsg::Data { data } => Input::Data(backlog.count(data)),
                ChannelMsg::WindowChange { col_width, row_height, .. } => {
                    Input::Resize { columns: col_width, rows: row_height }
                }
                ChannelMsg::Eof if kind != (Kind::Session { has_terminal: true }) => {
                    ended.take();
                    Input::Eof
                }
                ChannelMsg::Close => return,
                _ => continue,
            });
        }
    };
    let to_client = async {
        let mut output = output;
        if let Ok(true) = write_output(&writer, &mut output, kind).await {
            let _ = input_ended.await;
        }
        let _ = writer.close().await;
    };
    tokio::select! {
        () = from_client => {}
        () = to_client => {}
    }
}

/// Sends the stream's output to the client. Returns whether the client may still send input.
async fn write_output(
    writer: &ChannelWriteHalf<Msg>,
    output: &mut Receiver<Piece>,
    kind: Kind,
) -> Result<bool, russh::Error> {
    while let Some(piece) = output.recv().await {
        match piece {
            Piece::Out(bytes) => writer.data_bytes(bytes).await?,
            Piece::Err(bytes) => writer.extended_data_bytes(STDERR, bytes).await?,
            Piece::Eof if kind == Kind::Port => return writer.eof().await.map(|()| true),
            Piece::Opened | Piece::Eof => {}
            Piece::Lost(_) if kind == Kind::Port => break,
            Piece::Lost(error) => {
                let newline =
                    if kind == (Kind::Session { has_terminal: true }) { "\r\n" } else { "\n" };
                writer
                    .extended_data_bytes(STDERR, format!("tow: {error}\n").replace('\n', newline))
                    .await?;
                writer.exit_status(LOST).await?;
                return writer.eof().await.map(|()| false);
            }
            Piece::Exit(status) => {
                writer.exit_status(status.into()).await?;
                return writer.eof().await.map(|()| false);
            }
        }
    }
    Ok(false)
}
