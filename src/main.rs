use std::process::ExitCode;

fn main() -> ExitCode {
    tailport::run()
}
