//! `tailport status`.

use std::io;

use clap::Args;

use super::Outcome;
use super::live::{Connection, Live};
use super::output::{self, BAD, DOUBTFUL, GOOD, Output, paint, plain};
use crate::survey::{PENDING, Row, SERVING, Survey};

#[derive(Args)]
pub struct Status {
    /// Print it again at each change
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    output: Output,
}

impl Status {
    pub async fn run(self) -> Outcome {
        let live = Live::find(&self.connection.client().await?).await?;
        let (mut wake, mut shown) = (live.wake(), String::new());
        loop {
            let survey = live.survey(&live.objects());
            let text = self.output.render(&survey, || describe(&survey))?;
            if text != shown {
                output::print(&format!("{}{text}", if shown.is_empty() { "" } else { "\n" }))?;
                shown = text;
            }
            if !self.watch {
                let all_serve = survey.routes.iter().all(|row| row.state == SERVING);
                return Ok(output::exit_code(!all_serve || !survey.problems.is_empty()));
            }
            wake.burst().await;
        }
    }
}

fn describe(survey: &Survey) -> io::Result<String> {
    let head = ["ADDRESS", "IP", "BACKEND", "STATE", "SOURCE"].map(str::to_owned);
    let cells = |row: &Row| {
        let style = match row.state.as_str() {
            SERVING => GOOD,
            PENDING | "Degraded" | "Connecting" => DOUBTFUL,
            _ => BAD,
        };
        let or_dash = |text: Option<&String>| plain(text.filter(|text| !text.is_empty()).map_or("-", String::as_str));
        let (ip, backend) = (or_dash(row.tailnet_ips.first()), or_dash(Some(&row.backend)));
        [plain(&row.address), ip, backend, paint(style, &row.state), plain(&row.source)]
    };
    let routes = if survey.routes.is_empty() {
        "No routes.\n".to_owned()
    } else {
        output::table([head].into_iter().chain(survey.routes.iter().map(cells)))?
    };
    Ok(routes + &output::complaints(BAD, "problem", &survey.problems))
}
