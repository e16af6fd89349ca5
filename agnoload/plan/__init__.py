"""Private. Which rows make each batch. Nothing here touches data."""
