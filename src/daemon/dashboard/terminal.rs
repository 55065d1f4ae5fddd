//! Plays one rank's output on a virtual terminal, and gives its rows as styled text.

use std::collections::VecDeque;

use avt::{Cell, Observation, Observer, Pen, Row};

use crate::api::{Color, Span, TerminalView};
use crate::base::caller::Piece;

/// So wide that no progress bar wraps. The page wraps lines to its own width.
const COLUMNS: usize = 400;
/// How far up a program can move to redraw.
const ROWS: usize = 50;
const ROWS_KEPT: usize = 2000;
/// Rows that scroll off are whole until a feed ends, so each feed is small.
const FEED_BYTES: usize = 256;

pub struct Terminal {
    emulator: avt::Terminal,
    /// A character may be split between two pieces.
    decoder: encoding_rs::Decoder,
    history: History,
    rank: u32,
    title: String,
    starts_late: bool,
}

#[derive(Default)]
struct History {
    rows: VecDeque<Vec<Span>>,
    dropped: usize,
}

impl Observer for History {
    type Output = ();

    fn evicted(&mut self, _: &mut Observation<'_>, row: &Row) {
        self.rows.push_back(spans(row));
        if self.rows.len() > ROWS_KEPT {
            self.rows.pop_front();
            self.dropped += 1;
        }
    }

    fn end(&mut self, _: &mut Observation<'_>) {}
}

impl Default for Terminal {
    fn default() -> Self {
        Self {
            emulator: avt::Terminal::new(COLUMNS, ROWS).expect("neither size is zero"),
            decoder: encoding_rs::UTF_8.new_decoder_without_bom_handling(),
            history: History::default(),
            rank: 0,
            title: String::new(),
            starts_late: false,
        }
    }
}

impl Terminal {
    pub fn play(&mut self, piece: Piece) {
        // A new title is a new process, such as `run` after `setup`.
        if piece.title != self.title && self.emulator.cursor().col > 0 {
            self.emulator.feed_with("\r\n", &mut self.history);
        }
        (self.rank, self.title) = (piece.rank, piece.title);
        self.starts_late |= piece.starts_late;
        for bytes in piece.bytes.chunks(FEED_BYTES) {
            let room = self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or_default();
            let mut text = String::with_capacity(room);
            let _ = self.decoder.decode_to_string(bytes, &mut text, false);
            // As a terminal's driver does.
            self.emulator.feed_with(text.replace('\n', "\r\n").as_str(), &mut self.history);
        }
    }

    /// Leaves out the first `seen` rows, which have settled.
    pub fn view(&self, seen: usize) -> TerminalView {
        let History { rows, dropped } = &self.history;
        let first = seen.max(*dropped);
        let mut screen = Vec::from_iter(self.emulator.screen().visible_rows().map(spans));
        while screen.pop_if(|row| matches!(&row[..], [only] if only.text == "\n")).is_some() {}
        TerminalView {
            rank: self.rank,
            title: self.title.clone(),
            starts_late: self.starts_late,
            first,
            settled: rows.iter().skip(first - dropped).cloned().collect(),
            screen,
        }
    }
}

fn spans(row: &Row) -> Vec<Span> {
    let is_drawn = |cell: &Cell| {
        cell.char() != ' ' || cell.pen().background().is_some() || cell.pen().is_inverse()
    };
    let mut cells = row.cells();
    if !row.wraps_to_next() {
        cells = &cells[..cells.iter().rposition(is_drawn).map_or(0, |last| last + 1)];
    }
    let span = |cells: &[Cell]| {
        // The second half of a wide character has no width.
        let text = cells.iter().filter(|cell| cell.width() > 0).map(Cell::char).collect();
        styled(text, cells[0].pen())
    };
    let mut spans = Vec::from_iter(cells.chunk_by(|one, next| one.pen() == next.pen()).map(span));
    if !row.wraps_to_next() {
        spans.push(Span { text: "\n".into(), ..Span::default() });
    }
    spans
}

fn styled(text: String, pen: &Pen) -> Span {
    let color = |color| match color {
        avt::Color::Indexed(index) => Color::Indexed(index),
        avt::Color::RGB(own) => Color::Rgb([own.r, own.g, own.b]),
    };
    let effects = [
        ("bold", pen.is_bold()),
        ("faint", pen.is_faint()),
        ("italic", pen.is_italic()),
        ("underline", pen.is_underline()),
        ("struck", pen.is_strikethrough()),
        ("inverse", pen.is_inverse()),
    ];
    Span {
        text,
        color: pen.foreground().map(color),
        background: pen.background().map(color),
        effects: effects.iter().filter(|(_, is_on)| *is_on).map(|own| own.0.into()).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A byte at a time, which splits every character and sequence.
    fn played(text: &str) -> Terminal {
        let mut terminal = Terminal::default();
        text.bytes()
            .for_each(|byte| terminal.play(Piece { bytes: vec![byte], ..Piece::default() }));
        terminal
    }

    fn text(view: TerminalView) -> String {
        view.settled.into_iter().chain(view.screen).flatten().map(|span| span.text).collect()
    }

    #[test]
    fn output_reads_as_on_a_terminal() {
        let long = "word ".repeat(200) + "end\n";
        for (written, shown) in [
            ("10%\r20%\r100%\ndone", "100%\ndone\n"),
            ("a long state\r\x1b[Kshort\r\n", "short\n"),
            ("epoch 1\nstep 1\x1b[A\repoch 2\nstep 2", "epoch 2\nstep 2\n"),
            ("1/9\x08\x08\x082/9", "2/9\n"),
            ("⚠\u{fe0f} e\u{301}", "⚠\u{fe0f} e\u{301}\n"),
            ("é 界 🦀 <b>\n\nx", "é 界 🦀 <b>\n\nx\n"),
            ("\x1b]0;title\x07\x1b]8;;http://a.example\x07link\x1b]8;;\x07", "link\n"),
            (&long, &long),
        ] {
            assert_eq!(text(played(written).view(0)), shown);
        }
    }

    #[test]
    fn colours_become_spans() {
        let view = played("\x1b[1;31mred\x1b[0m \x1b[48;2;1;2;3mon").view(0);
        assert_eq!(
            serde_json::json!(view.screen),
            serde_json::json!([[
                {"text": "red", "color": 1, "effects": ["bold"]},
                {"text": " "},
                {"text": "on", "background": [1, 2, 3]},
                {"text": "\n"},
            ]])
        );
    }

    #[test]
    fn rows_keep_their_numbers_when_old_ones_are_dropped() {
        let terminal = played(&String::from_iter((0..3000).map(|row| format!("{row}\n"))));
        for (seen, first) in [(0, 3001 - ROWS - ROWS_KEPT), (2900, 2900)] {
            let view = terminal.view(seen);
            assert_eq!(view.first, first);
            assert_eq!(text(view), String::from_iter((first..3000).map(|row| format!("{row}\n"))));
        }
    }
}
