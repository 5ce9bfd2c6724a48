import os

from pydantic import BaseModel, SecretStr, TypeAdapter


class Tenant(BaseModel):
    api_key: SecretStr
    webhook_url: str
    webhook_secret: SecretStr


class Settings(BaseModel):
    database_url: str
    tenants: dict[str, Tenant]


def load_settings() -> Settings:
    return Settings(
        database_url=os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///catalog.db"),
        tenants=TypeAdapter(dict[str, Tenant]).validate_json(os.environ["TENANTS"]),
    )
