//! `top` on a terminal. Keys are read while the daemon is asked, so a slow site does not freeze it.

use std::time::{Duration, Instant};

use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Style};
use ratatui::text::Line;
use ratatui::widgets::{Cell, Row, Table};
use ratatui::{DefaultTerminal, Frame};
use tokio::sync::mpsc;

use super::rows::{self, IDLE_BELOW, TITLES, USE};
use crate::api::{self, Activity, Client};
use crate::base::error::{Context as _, Error, Result};
use crate::base::{text, timing};
use crate::cli::Context;
use crate::cli::terminal::Terminal;

const FAILED: &str = "cannot use the terminal";
/// A narrow terminal goes without these columns, in this order.
const DISPENSABLE: [usize; 5] = [2, 6, 3, 7, 5];
const WIDEST_NAME: usize = 30;

struct View {
    all: Vec<Activity>,
    heard_at: Instant,
    trouble: Option<Error>,
    why_empty: &'static str,
    in_detail: bool,
    /// The first row that is shown, and how many fit.
    top: usize,
    height: usize,
}

pub fn show(
    all: Vec<Activity>,
    names: Vec<String>,
    in_detail: bool,
    context: &mut Context,
) -> Result<()> {
    let view = View {
        all,
        heard_at: Instant::now(),
        trouble: None,
        why_empty: super::why_empty(&names),
        in_detail,
        top: 0,
        height: 1,
    };
    let mut screen = ratatui::try_init().context(FAILED)?;
    let (sender, news) = mpsc::unbounded_channel();
    let outcome = context.runtime.block_on(async {
        tokio::select! {
            outcome = view.follow(&mut screen, news) => outcome,
            () = ask_again(&mut context.client, names, sender) => Ok(()),
        }
    });
    ratatui::restore();
    outcome
}

async fn ask_again(
    client: &mut Client,
    names: Vec<String>,
    news: mpsc::UnboundedSender<Result<Vec<Activity>>>,
) {
    loop {
        tokio::time::sleep(timing::TOP).await;
        let _ = news
            .send(client.call(api::Top { names: names.clone() }, &mut Terminal::default()).await);
    }
}

impl View {
    async fn follow(
        mut self,
        screen: &mut DefaultTerminal,
        mut news: mpsc::UnboundedReceiver<Result<Vec<Activity>>>,
    ) -> Result<()> {
        loop {
            screen.draw(|frame| self.draw(frame)).context(FAILED)?;
            let drawn_at = Instant::now();
            while news.is_empty()
                && drawn_at.elapsed().as_secs() == 0
                && !event::poll(Duration::ZERO).context(FAILED)?
            {
                tokio::time::sleep(Duration::from_millis(30)).await;
            }
            match news.try_recv() {
                Ok(Ok(all)) => {
                    (self.all, self.heard_at, self.trouble) = (all, Instant::now(), None)
                }
                Ok(Err(error)) => self.trouble = Some(error),
                Err(_) => {}
            }
            while event::poll(Duration::ZERO).context(FAILED)? {
                let Event::Key(key) = event::read().context(FAILED)? else { continue };
                match key.code {
                    KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                        return Ok(());
                    }
                    KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                    KeyCode::Char('g') => (self.in_detail, self.top) = (!self.in_detail, 0),
                    KeyCode::Down | KeyCode::Char('j') => self.top += 1,
                    KeyCode::Up | KeyCode::Char('k') => self.top = self.top.saturating_sub(1),
                    KeyCode::PageDown | KeyCode::Char(' ') => self.top += self.height,
                    KeyCode::PageUp => self.top = self.top.saturating_sub(self.height),
                    _ => {}
                }
            }
        }
    }

    fn draw(&mut self, frame: &mut Frame<'_>) {
        let [body, foot] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        let rows = rows::of(&self.all, self.in_detail);
        self.height = usize::from(body.height).saturating_sub(1).max(1);
        self.top = self.top.min(rows.len().saturating_sub(self.height));
        let is_stale = self.trouble.is_some() || self.heard_at.elapsed() > timing::TOP * 3;
        frame.render_widget(self.footer(rows.len(), is_stale), foot);
        if rows.is_empty() {
            return frame.render_widget(self.why_empty, body);
        }
        let width = |at: usize| {
            let widest =
                rows.iter().map(|row| Line::raw(&row.cells[at]).width()).max().unwrap_or(0);
            widest.min(WIDEST_NAME).max(TITLES[at].len())
        };
        let mut columns = Vec::from_iter((0..TITLES.len()).map(|at| (at, width(at))));
        for column in DISPENSABLE {
            let needed: usize = columns.iter().map(|(_, width)| width + 2).sum();
            columns.retain(|(at, _)| *at != column || needed - 2 <= body.width.into());
        }
        let shown = rows.iter().skip(self.top).take(self.height).map(|row| {
            let cell = |(at, _): &(usize, usize)| match (*at, row.utilization) {
                (USE, Some(..IDLE_BELOW)) => {
                    Cell::new(row.cells[USE].as_str()).style(Color::Yellow)
                }
                (USE, Some(_)) => Cell::new(row.cells[USE].as_str()).style(Color::Green),
                _ => Cell::new(row.cells[*at].as_str()),
            };
            let style = if row.is_detail || is_stale { Style::new().dim() } else { Style::new() };
            Row::new(columns.iter().map(cell)).style(style)
        });
        let widths = columns.iter().map(|(at, width)| match TITLES.len() - at {
            1 => Constraint::Fill(1),
            _ => Constraint::Length(*width as u16),
        });
        let header = Row::new(columns.iter().map(|(at, _)| TITLES[*at])).style(Style::new().bold());
        frame.render_widget(Table::new(shown, widths).header(header).column_spacing(2), body);
    }

    fn footer(&self, rows: usize, is_stale: bool) -> Line<'static> {
        if is_stale {
            let age = text::duration(self.heard_at.elapsed().as_secs() as i64);
            let why =
                self.trouble.as_ref().map_or("the daemon has not answered".into(), Error::summary);
            return Line::styled(
                format!("This is {age} old: {}", text::printable_line(&why)),
                Color::Red,
            );
        }
        let shown = format!("rows {}-{} of {rows}   ", self.top + 1, self.top + self.height);
        let place = if rows > self.height { shown } else { String::new() };
        Line::styled(format!("{place}g: each node and GPU   q: quit"), Style::new().dim())
    }
}
